"""Factorial studies: their design, their runs, and what each factor did. Nothing here needs JAX."""
