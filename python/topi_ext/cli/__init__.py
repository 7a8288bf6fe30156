"""The `topi-ext` command."""

from .main import main

__all__ = ["main"]
