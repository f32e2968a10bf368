"""A source for each way of storing an array."""
