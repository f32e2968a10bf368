"""gpuslab's Ops."""
