"""Recipes, overrides and validation."""
