"""Running reads on the worker threads, ahead of their use and within `host_memory`."""
