"""What schedulers, workers and the simulator agree on about steps and blocks."""
