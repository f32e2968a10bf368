"""What a sample is: its shape and dtype, which samples lie together, and the reads that fill a buffer with some."""
