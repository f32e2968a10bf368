"""`gpuslab run`: a job on a free card, started again where that can help."""
