"""`ocl data check` and `pack`: one pass over every image of a source, or of published shards."""
