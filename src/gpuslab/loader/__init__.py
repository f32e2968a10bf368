"""What NumPy users hold: the lazy array, sequences, and epochs of batches."""
