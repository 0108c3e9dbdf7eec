"""The commands that call a running mesh from a terminal."""
