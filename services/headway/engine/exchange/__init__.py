"""The transports that carry tokens to the experts of other ranks."""
