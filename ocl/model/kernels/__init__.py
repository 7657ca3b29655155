"""Pallas kernels for NVIDIA GPUs, each beside a twin in plain JAX that runs everywhere else."""
