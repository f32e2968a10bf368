"""Writing arrays a few rows at a time: `create`, `save` and `convert`."""
