"""Trained encoders, outside the runs that made them."""
