"""`headway bench`: an open-loop load generator, and the figures made from its samples."""
