"""A rank's table of weights, and how they get there from a file. It knows of no model."""
