"""The cards, the back ends, the device stream, the slab and the ledger. Theano is imported on first use."""
