"""Masks, views and losses, as pure functions."""
