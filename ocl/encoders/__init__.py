"""Finding, loading and exporting trained encoders."""
