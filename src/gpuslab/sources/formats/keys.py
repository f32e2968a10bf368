"""Choosing one array from a file that holds several."""

from __future__ import annotations

from typing import Sequence

from gpuslab.errors import ArrayKeyError

_LISTED = 50


def only_key(path: str, keys: Sequence[str]) -> str:
    if not keys:
        raise ArrayKeyError(f"{path} holds no arrays. If this is a folder of images, gpuslab convert makes some.")
    if len(keys) > 1:
        error = ArrayKeyError(
            f"{path} holds {len(keys)} arrays. Choose one with key=: {listing(keys)}. gpuslab.info(path) shows them."
        )
        error.choices = sorted(keys)
        raise error
    return keys[0]


def no_such_key(path: str, key: str, keys: Sequence[str]) -> ArrayKeyError:
    return ArrayKeyError(f"{path} has no array {key!r}. Its arrays: {listing(keys)}.")


def listing(keys: Sequence[str]) -> str:
    """The keys as a message names them."""
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return (", ".join(map(repr, sorted(keys)[:_LISTED])) or "none") + more
