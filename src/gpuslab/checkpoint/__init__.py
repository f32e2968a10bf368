"""`gpuslab.Checkpoint`, its files, and saving after SIGTERM."""
