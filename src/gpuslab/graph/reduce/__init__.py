"""Passes over whole sets, a piece at a time."""
