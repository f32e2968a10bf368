"""What NumPy users hold: the lazy array, its private copy, its windows and sequences."""
