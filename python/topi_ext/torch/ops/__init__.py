"""A module for each operator maps PyTorch's arguments to it. Its `install` overrides the stock operators."""
