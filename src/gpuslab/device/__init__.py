"""The back ends, the slab, and the ledger that divides a device's memory. Theano is imported on first use."""
