"""Keeping a run alive: checkpoints and restarts."""
