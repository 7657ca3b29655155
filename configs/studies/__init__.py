"""Studies: recipes that also have `get_study()`, for `ocl sweep`."""
