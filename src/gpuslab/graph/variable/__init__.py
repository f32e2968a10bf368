"""The shared variable that stands for a dataset."""

from gpuslab.pickles import __getattr__  # noqa: F401 (the pickles of version 0.1 name a module of this name)
