"""The books of the KV cache: blocks, windows, states and cached prefixes."""
