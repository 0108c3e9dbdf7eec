"""One rank's weights, KV tensors, forward pass and sampling."""
