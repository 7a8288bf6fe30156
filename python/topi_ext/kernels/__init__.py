"""Pieces that hand-written CUDA templates share."""
