"""One attempt at a run, as rank 0 and as the other ranks go through it."""
