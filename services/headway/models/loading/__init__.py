"""Which tensors a model has, and which slots they fill. Nothing here needs Paddle."""
