"""`gpuslab.Checkpoint`, its files, `gpuslab.restore`, and saving after SIGTERM."""
