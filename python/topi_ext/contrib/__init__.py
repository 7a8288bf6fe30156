"""Other libraries as implementations."""
