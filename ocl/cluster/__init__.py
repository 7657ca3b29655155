"""The module path that jobs queued by ocl 0.1.0 call."""
