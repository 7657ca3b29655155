"""The Vision Transformer, and what it costs."""
