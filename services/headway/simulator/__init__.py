"""Runs the real routing, scheduling and step protocol under a virtual clock and a cost model."""
