"""Objects behind a URL: their clients, their versions, and the disk cache."""
