"""Which rows, in which order, on which rank. Pure arithmetic: no I/O and no threads.

The order for a given seed is a promise to users. Nothing here may change a result, and nothing uses NumPy's random
generators, whose streams may change between releases. A position maps to a row through keyed permutations, so no
index is held, and a resumed run reads no skipped batch.
"""
