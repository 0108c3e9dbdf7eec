"""What steps, drafts and fetches cost, and the sizes that follow."""
