"""The data behind a shared variable, its options, and the container that holds it."""
