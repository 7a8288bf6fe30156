"""One folder for each family of operators."""
