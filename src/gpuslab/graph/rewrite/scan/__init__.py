"""The rewrite's work on `scan`."""
