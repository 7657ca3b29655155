"""ocl's own kernels for NVIDIA GPUs from Ampere on, written with Pallas's Triton back end."""
