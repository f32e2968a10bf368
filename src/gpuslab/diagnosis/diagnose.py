"""`gpuslab.diagnose`: from a log to the diagnosis of its first failure."""

from __future__ import annotations

import codecs
import dataclasses
from typing import BinaryIO

from gpuslab.common.arguments import kind_of
from gpuslab.common.shown import TextReprMixin
from gpuslab.diagnosis import advice
from gpuslab.diagnosis.causes import SETUP, UNKNOWN, cause_of
from gpuslab.diagnosis.figures import Figures, figures_in
from gpuslab.diagnosis.logs import BLOCK, Scanner
from gpuslab.diagnosis.obstacles import obstacle_in
from gpuslab.errors import WrongTypeError
from gpuslab.pickles import stable_name

_ENCODINGS = ["utf_8", "utf_16", "latin_1"]  # all that matters is ASCII; PowerShell writes UTF-16


@stable_name
@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Figures, TextReprMixin):
    """What a log's first failure means. The attributes are the keys of `gpuslab doctor LOG --json`.

    Attributes:
        kind, summary, evidence, remedies: The cause; the same as a sentence; the log's lines; what to do, best first.
        alternative, how_to_tell: Another kind that the log can't rule out, or None; and how to decide.
        repeats: Whether the program itself is at fault, so that a restart would fail in the same way.
        backend: The framework whose message it is.
        requested_bytes, free_bytes, total_bytes, cached_bytes, other_bytes: None where the log doesn't tell. The last
            two are unused in the framework's cache, and held outside its allocator.
        op, shapes, dtype: The failing Op, and its inputs.
    """

    kind: str = UNKNOWN
    summary: str = advice.summary(UNKNOWN, Figures())
    evidence: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()
    alternative: str | None = None
    how_to_tell: str | None = None
    repeats: bool = False


def diagnose(text: str) -> Diagnosis:
    """Explain the first GPU or memory failure in a log. The kind is "unknown" where there is none.

    >>> gpuslab.diagnose("GpuArrayException: cuStreamSynchronize: CUDA_ERROR_LAUNCH_FAILED").kind
    'context-lost'
    """
    if not isinstance(text, str):
        raise WrongTypeError(f"diagnose takes a log's text, not a {kind_of(text)}. Read or decode it first.")
    scanner = Scanner()
    scanner.feed(text)
    return diagnosis_of(scanner)


def diagnose_file(file: BinaryIO) -> Diagnosis:
    import charset_normalizer

    block, scanner = file.read(BLOCK), Scanner()
    guess = charset_normalizer.from_bytes(block[: 2**14], cp_isolation=_ENCODINGS, threshold=1).best()
    decoder = codecs.getincrementaldecoder(guess.encoding if guess else "latin_1")("replace")
    while block:
        scanner.feed(decoder.decode(block))
        block = file.read(BLOCK)
    return diagnosis_of(scanner)


def diagnosis_of(scanner: Scanner) -> Diagnosis:
    log = scanner.excerpt()
    if log is None:
        return Diagnosis()
    figures = figures_in(log)
    cause = cause_of(log, figures)
    obstacle = obstacle_in(log) if cause.kind == SETUP else None
    return Diagnosis(
        **vars(figures),
        kind=cause.kind,
        summary=obstacle.summary if obstacle else advice.summary(cause.kind, figures),
        remedies=obstacle.remedies if obstacle else advice.remedies(cause.kind, figures, log),
        evidence=log.evidence,
        alternative=cause.alternative,
        how_to_tell=advice.how_to_tell(cause),
        repeats=bool(log.find(advice.FAULTY_KERNEL) or (obstacle and obstacle.repeats)),
    )
