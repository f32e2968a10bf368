"""Writing arrays a few rows at a time: `create` and `convert`."""
