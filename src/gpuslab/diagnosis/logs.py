"""From a log of any size, as people have it, to the few lines around its first failure.

The first failure counts as the cause, and only its own traceback gives figures.
"""

from __future__ import annotations

import re

from gpuslab.diagnosis.signs import FAILURES, HINTS, Found, first_sign, pattern

BLOCK = 2**20  # characters that are searched at once
_BEFORE, _AFTER = 2**15, 2**17  # kept around a failure
_LONGEST_LINE = 300  # of evidence
_LOOK_AHEAD = 2**12  # a wording that ends nearer to a block's end may have been cut

_COLOURS = re.compile(r"\[(?:(?<=\x1b\[)[\d;?]{0,16}[A-Za-z]|[\d;]{1,16}m)")  # pasting often loses the escape
_PREFIXES = re.compile(
    r"""\n(?:[ \t]{0,8}(?:>
      | \d{4}[-/]\d\d[-/]\d\d[T ]\d\d:[\d:.,]{2,16}(?:Z|[+-]\d\d:?\d\d)?:?(?:\ (?:stdout|stderr)\ [FP])?
      | (?:[A-Z][a-z]{2}\ +\d\d?\ )?\d\d:\d\d:\d\d[\d.,]{0,10}(?:\ \S{1,40}\ \S{1,40}\[\d+\]:)?
      | \[(?=[^\]\n]{0,40}\d[:.]\d\d)[\w\ :.,/+-]{1,48}\]:?
      | \[rank\d+\]: | \[\d+,\d+\]<std...>: | [\w.-]{1,40}[-_]\d+\ +\|
    )){1,8}""",
    re.VERBOSE,
)
_DROPPED = bytes([*range(33), *b">*`"])  # white space, and what mail and forums add
_RAISED = re.compile(r"(\n[ \t]{0,16}(?:[\w.]{1,60}\.)?)M(?=emoryError)")
_NAMED = re.compile(rb"M(?<![Oo]fM)(?<!DeviceM)(?=emoryError)")
_TRACEBACK = pattern(r"(?<!occurred:)(?<!following exception:)traceback \(most recent call last\)")
_EXCEPTION = pattern("(error|exception)(:|$)")


def cleaned(text: str) -> str:
    """The text without colour codes, time stamps and other prefixes."""
    return _PREFIXES.sub("\n", "\n" + _COLOURS.sub("", text).replace("\r", "\n"))


def squeeze(text: str) -> str:
    """The text in lower case and without white space, as signs are matched."""
    kept = _RAISED.sub(r"\1~", text) if "MemoryError" in text else text
    return _NAMED.sub(b"%", kept.encode("ascii", "ignore").translate(None, _DROPPED)).lower().decode()


class Excerpt:
    """A log's first failure. `text` has it with its traceback, and `earlier` what precedes it; both are squeezed."""

    def __init__(self, raw: str, is_certain: bool) -> None:
        self._raw = cleaned(raw)
        self._places = [at for at, c in enumerate(self._raw) if c.isascii() and ord(c) not in _DROPPED]
        whole = squeeze(self._raw)
        found = first_sign(FAILURES if is_certain else HINTS, whole)
        assert found is not None
        line_start = self._raw.rfind("\n", 0, self._places[found.start])
        line = max(found.start - 100, len(squeeze(self._raw[: line_start + 1])))
        # A message on standard error comes before its traceback, and an exception's comes after.
        is_raised = _EXCEPTION.search(whole[line : found.end])
        starts = [match.start() for match in _TRACEBACK.finditer(whole)]
        self._start = max((at for at in starts if at < found.start), default=0) if is_raised else line
        later = [at for at in starts if at > found.start]
        is_headline = later and later == starts and whole[found.start : found.end] in whole[later[0] :]
        later = later[0 if is_raised and not is_headline else 1 :]
        self.earlier, self.text = whole[: found.start], whole[self._start : later[0] if later else None]
        self.sign = Found(found.start - self._start, found.end - self._start, found.cause)
        self.is_certain = is_certain
        self._cited: list[tuple[int, int]] = []
        self.cite(*self.sign[:2])

    def find(self, wording: str, *, cite: bool = False, or_earlier: bool = False) -> re.Match[str] | None:
        """The wording's first match in `text`, or with `or_earlier` its last in `earlier`. `cite` makes it evidence."""
        match, offset = pattern(wording).search(self.text), 0
        if match is None and or_earlier:
            match, offset = next(reversed(list(pattern(wording).finditer(self.earlier))), None), -self._start
        if match and cite:
            self.cite(match.start() + offset, match.end() + offset)
        return match

    def cite(self, start: int, end: int) -> None:
        """Add the log's lines around this span of `text` to the evidence."""
        first, last = self._places[self._start + start], self._places[self._start + end - 1]
        line_start, line_end = self._raw.rfind("\n", 0, first) + 1, (self._raw + "\n").find("\n", last)
        begin = line_start if last - line_start < _LONGEST_LINE else max(line_start, first - 60)
        if not any(a <= first and last <= b for a, b in self._cited):
            self._cited.append((begin, min(line_end, max(last + 1, begin + _LONGEST_LINE))))

    def as_written(self, start: int, end: int) -> str:
        """This span of `text` in the log's own upper and lower case."""
        written = self._raw[self._places[self._start + start] : self._places[self._start + end - 1] + 2]
        return "".join(written.split())[: end - start + written.count(">") + written.count("*")]

    @property
    def evidence(self) -> tuple[str, ...]:
        lines = (" ".join(self._raw[start:end].split()) for start, end in sorted(self._cited))
        return tuple("".join(filter(str.isprintable, line)) for line in lines)


class Scanner:
    """A search for the first failure in a log, which is fed in pieces. It holds a bounded part of the log."""

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._n_pending = 0
        self._searched = ""  # the end of the last block, which the next one overlaps
        self._failure: str | None = None
        self._hint: str | None = None

    def feed(self, text: str) -> None:
        for start in range(0, len(text), BLOCK):
            if self._failure is None or self._n_pending < _AFTER:
                self._pending.append(text[start : start + BLOCK])
                self._n_pending += len(self._pending[-1])
            if self._failure is None and self._n_pending >= BLOCK:
                self._search(_LOOK_AHEAD)

    def excerpt(self) -> Excerpt | None:
        if self._failure is None:
            self._search(0)
        if self._failure is not None:
            text = self._failure + "".join(self._pending)[:_AFTER]
            return Excerpt(text, True) if first_sign(FAILURES, squeeze(cleaned(text))) else None
        return Excerpt(self._hint, False) if self._hint else None

    def _search(self, look_ahead: int) -> None:
        block = self._searched + "".join(self._pending)
        self._pending, self._n_pending = [], 0
        squeezed = squeeze(cleaned(block))
        if (found := first_sign(FAILURES, squeezed)) and found.end + min(look_ahead, 256) <= len(squeezed):
            self._failure = _around(block, found)
        elif self._hint is None and (found := first_sign(HINTS, squeezed)):
            self._hint = _around(block, found)
        self._searched = _from_a_line_start(block[-_BEFORE:]) if len(block) > _BEFORE else block


def _from_a_line_start(text: str) -> str:
    return text[text.find("\n", 0, _LOOK_AHEAD) + 1 :]


def _around(block: str, found: Found) -> str:
    """The block, less what lies far before the sign."""
    start, step = 0, BLOCK
    while step >= _BEFORE // 4:
        if start + step < len(block) and len(squeeze(cleaned(block[: start + step]))) <= found.start:
            start += step
        else:
            step //= 2
    return _from_a_line_start(block[start - _BEFORE :]) if start > _BEFORE else block
