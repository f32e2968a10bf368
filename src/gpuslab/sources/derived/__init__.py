"""Sources whose rows are worked out from other views."""
