"""One rank's compute, with no gRPC: a batch goes in, and outcomes come out."""
