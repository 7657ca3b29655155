"""Compiling the training step ahead of time, for GPUs that are not here, and reading the program that XLA makes."""
