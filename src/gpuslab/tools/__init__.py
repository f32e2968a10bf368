"""The programs around the loader: plan, convert, doctor and bench."""
