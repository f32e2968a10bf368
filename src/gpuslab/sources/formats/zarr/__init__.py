"""gpuslab's own reader of Zarr, formats 2 and 3."""
