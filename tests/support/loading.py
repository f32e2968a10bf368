"""Datasets that are read from files, so that a test can count the bytes."""

import itertools

import numpy as np

import gpuslab


def loader_of_files(folder):
    """A function that stores an array in a new npy file in this folder, and loads that."""
    numbers = itertools.count()

    def load(array):
        np.save(path := folder / f"{next(numbers)}.npy", array)
        return gpuslab.load(path)

    return load
