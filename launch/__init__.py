"""Templates of the scripts that `ocl submit` runs."""
