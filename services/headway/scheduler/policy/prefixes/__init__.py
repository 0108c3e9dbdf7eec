"""Blocks that come from, or go to, another rank or the disk."""
