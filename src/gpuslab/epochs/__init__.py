"""`gpuslab.batches`, and the epochs and states that it shares with `Feed`."""
