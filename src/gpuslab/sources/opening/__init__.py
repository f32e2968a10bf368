"""From a path or an object to a source."""
