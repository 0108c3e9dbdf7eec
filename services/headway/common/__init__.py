"""Small helpers that any service may use."""
