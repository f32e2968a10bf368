"""Sources over other sources: shards, transposed axes, fields and CF packing."""
