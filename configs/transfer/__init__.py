"""Recipes that train a classifier on an encoder. The encoder supplies the sizes."""
