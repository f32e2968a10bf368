"""How far a model has come in its feed. Inside a range of `slabs`, the feed's own position is ahead of that."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Hashable

from gpuslab.sampling.epoch_sampler import Position


class FeedPlace:
    """Follows the calls of the training functions, and the batch indices that they are given."""

    def __init__(self, feed: Any) -> None:
        self._feed = feed
        self._range: Position | None = None  # the start of the range that the next three are of
        self._length = 0
        self._n_reached = 0  # of its batches
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._goes_in_order = True  # once through each range, batch by batch
        self._takes_many_calls = False

    def follow(self, function: Hashable, index: Any) -> None:
        if (length := self._n_out()) < 2:
            return
        if self._range is not self._feed._item_start:
            # One index for a whole range: that function walks through it by itself.
            self._goes_in_order &= self._n_reached != 1 or self._length < 2
            self._range, self._length, self._n_reached = self._feed._item_start, length, 0
            self._calls.clear()
        self._calls[function] += 1
        self._takes_many_calls |= self._calls[function] > 1
        if index is not None:
            n_reached = int(index) - self._feed._next_index() + length + 1
            self._goes_in_order &= n_reached in (self._n_reached, self._n_reached + 1)
            self._n_reached = n_reached

    def position(self) -> Position | None:
        """After the batch that a function was last given, or else the feed's own."""
        feed = self._feed
        if self._is_followed():
            return dataclasses.replace(feed._position, batch=feed._item_start.batch + self._n_reached)
        return None if feed is None else feed._position

    def is_known(self) -> bool:
        return self._n_out() < 2 or self._is_followed()

    def is_lost_in_a_range(self) -> bool:
        """Whether, by the number of calls, an unknown part of the range is trained on."""
        if self.is_known() or self._range is not self._feed._item_start:
            return False
        return self._takes_many_calls and max(self._calls.values()) % self._length != 0

    def _is_followed(self) -> bool:
        return (
            self._n_out() > 1 and self._range is self._feed._item_start and self._goes_in_order and self._n_reached > 0
        )

    def _n_out(self) -> int:
        """How many batches the loop's body has at once."""
        feed = self._feed
        return 0 if feed is None or feed._item_start is None else feed._position.batch - feed._item_start.batch
