"""Choosing a run's kernels: each candidate is checked against plain JAX, and the fastest correct one wins."""
