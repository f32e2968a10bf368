"""Random permutations and numbers that are pure functions of a key."""

from __future__ import annotations

import functools
import hashlib

import numpy as np

_LARGEST_TABLE = 2**16
_FEISTEL_ROUNDS = 8
_U64 = np.uint64
_STEP = 0x9E3779B97F4A7C15  # of SplitMix64's state


def key_of(*parts: int | str) -> int:
    """A key of these parts. They are hashed, not added: seed 1's first epoch has nothing to do with seed 0's second."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def _hashed(values: np.ndarray, key: int) -> np.ndarray:
    """The outputs of the SplitMix64 generator seeded with `key`, at these positions."""
    mixed = values.astype(_U64) * _U64(_STEP)
    mixed += _U64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> _U64(shift)
        mixed *= _U64(factor)
    return mixed ^ (mixed >> _U64(31))


def random_bits(positions: np.ndarray, n_bits: int, key: int) -> np.ndarray:
    """Some of an endless run of independent whole numbers below `2**n_bits`."""
    return (_hashed(positions, key) & _U64(2**n_bits - 1)).astype(np.int64)


def advanced(key: int, n_positions: int) -> int:
    """The key whose `random_bits` are those of `key` from a later position on."""
    return (key + int(n_positions) * _STEP) % 2**64


def shuffled(length: int, key: int) -> np.ndarray:
    """A uniform permutation of `range(length)`: the positions, sorted by a 32-bit hash."""
    hashes = _hashed(np.arange(length), key)
    # NumPy sorts 16-bit keys in linear time, so two passes beat one comparison sort.
    order = np.argsort((hashes >> _U64(32)).astype(np.uint16), kind="stable")
    return order[np.argsort((hashes >> _U64(48)).astype(np.uint16)[order], kind="stable")]


def permuted(positions: np.ndarray, length: int, key: int) -> np.ndarray:
    """Some entries of a random permutation of `range(length)`, which is never built if it is long."""
    if length <= _LARGEST_TABLE:
        return _table(length, key)[positions]
    values = _feistel(positions.astype(_U64), length, key)
    outside = np.flatnonzero(values >= _U64(length))
    while len(outside):  # follow each cycle until it is back in range
        values[outside] = _feistel(values[outside], length, key)
        outside = outside[values[outside] >= _U64(length)]
    return values.astype(np.int64)


@functools.lru_cache(maxsize=2)  # each shuffle buffer of an epoch asks for the same
def _table(length: int, key: int) -> np.ndarray:
    return shuffled(length, key)


def _feistel(values: np.ndarray, length: int, key: int) -> np.ndarray:
    """A bijection on the numbers that have no more bits than `length - 1`."""
    bits = (length - 1).bit_length()
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> _U64(right_bits), values & _U64(2**right_bits - 1)
    for number in range(_FEISTEL_ROUNDS):
        if 2**right_bits <= len(values) // 8:  # each value of the half is hashed once
            mixed = _hashed(np.arange(2**right_bits), key_of(key, number)) & _U64(2**left_bits - 1)
            mixed = mixed.take(right.view(np.int64))
        else:
            mixed = _hashed(right, key_of(key, number)) & _U64(2**left_bits - 1)
        left, right = right, left ^ mixed
        left_bits, right_bits = right_bits, left_bits
    return (left << _U64(right_bits)) | right


def spread(positions: np.ndarray, length: int, key: int) -> np.ndarray:
    """Some entries of a random permutation of `range(length)`, in which every run covers the range evenly.

    Positions go in turn to the two halves of the range, and so on within each half; a coin for each range decides
    which half is first. A buffer of blocks drawn so has the whole file's mix of classes, even if the file is sorted.
    """
    turn = positions.astype(np.int64)
    first, size = np.zeros_like(turn), np.full_like(turn, length)
    for depth in range((length - 1).bit_length()):
        upper_starts = (_hashed(first, key_of(key, depth)) >> _U64(63)).astype(np.int64)
        lower_size = (size + 1 - upper_starts) // 2  # of an odd range, the half that starts is the larger
        is_upper = (turn & 1) != upper_starts
        first = np.where(is_upper, first + lower_size, first)
        size = np.where(is_upper, size - lower_size, lower_size)
        turn = turn >> 1
    return first
