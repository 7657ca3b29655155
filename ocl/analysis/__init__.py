"""What an encoder has learned, and whether two views show the same thing."""
