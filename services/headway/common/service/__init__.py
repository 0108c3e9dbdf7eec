"""A service as a process: its signals, logs, traces and probes."""
