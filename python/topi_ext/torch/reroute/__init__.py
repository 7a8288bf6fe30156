"""Gives our kernels to unmodified models, by overriding PyTorch's in its dispatcher."""
