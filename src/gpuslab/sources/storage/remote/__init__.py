"""Files behind a URL: their clients, the failures and retries of requests, and the disk cache."""
