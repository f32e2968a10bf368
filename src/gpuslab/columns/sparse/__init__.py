"""The column whose samples are the rows of a sparse matrix."""
