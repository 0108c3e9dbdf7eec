"""What this machine can run on, and the start of Paddle and of a back end there."""
