"""The programs around the loader: plan, create, convert, doctor and bench."""
