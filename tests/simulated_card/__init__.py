"""The simulated card's counters and settings, for a process that runs under `with-card`."""

import ctypes
from pathlib import Path

WITH_CARD = Path(__file__).with_name("with-card")


def has_real_card():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "card_set")
    except OSError:
        return False


class Card:
    """`card["clock"]` reads a figure, and `card["taken"] = 0` sets one. README.md lists them."""

    def __init__(self):
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._cuda.card_get.restype = ctypes.c_double
        self._cuda.card_set.argtypes = [ctypes.c_char_p, ctypes.c_double]

    def __getitem__(self, name):
        return self._cuda.card_get(name.encode())

    def __setitem__(self, name, value):
        self._cuda.card_set(name.encode(), value)
