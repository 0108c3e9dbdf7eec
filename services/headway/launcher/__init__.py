"""Starts and supervises the services of a mesh on one host."""
