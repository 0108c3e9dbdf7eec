"""The links between services, and what protects them."""
