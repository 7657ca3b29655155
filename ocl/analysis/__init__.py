"""Analyses of what an encoder has learned, and the audit of whether two views show the same thing."""
