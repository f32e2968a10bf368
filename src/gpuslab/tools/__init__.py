"""The programs around the loader: plan, create, save, convert, doctor and bench."""
