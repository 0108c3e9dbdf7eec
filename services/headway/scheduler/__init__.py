"""One rank's queue and KV blocks: decides what boards each step."""
