"""Chooses a kernel while a program runs: by a record, a stored verdict, a guess, and then by measurement."""
