"""Workloads, targets, compilation and the build cache."""
