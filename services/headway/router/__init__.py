"""The public face of a mesh: validates, tokenises, chooses a rank and streams text."""
