"""Where tensors come from. Nothing here needs Paddle."""
