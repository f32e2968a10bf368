"""The column whose samples are windows of other arrays."""
