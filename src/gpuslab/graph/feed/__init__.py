"""`gpuslab.Feed`: shuffled epochs for a compiled function."""
