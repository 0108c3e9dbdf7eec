"""From hidden states to tokens and their scores."""
