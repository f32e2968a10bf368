"""The one rewrite, which moves each choice of rows down to its dataset."""
