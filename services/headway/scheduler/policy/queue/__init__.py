"""The order in which waiting requests are served."""
