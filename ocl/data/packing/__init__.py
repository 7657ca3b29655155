"""`ocl data check` and `ocl data pack`, which each make one pass over every image of a source."""
