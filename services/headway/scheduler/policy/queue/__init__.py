"""Who waits, in what order, and who gets room."""
