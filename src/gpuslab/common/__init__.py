"""Small things that all parts use."""
