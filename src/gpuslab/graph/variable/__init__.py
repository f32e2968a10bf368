"""The shared variable that stands for a dataset."""

from gpuslab.pickles import __getattr__  # noqa: F401 (the pickles of the first release name a module of this name)
