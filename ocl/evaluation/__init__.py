"""Batched inference, and the protocols that score an encoder."""
