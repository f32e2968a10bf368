"""Messages that name Python's arguments, put in the command line's words."""

from __future__ import annotations

import re
import sys

_ARGUMENTS = (
    "axis|batch_size|chunk_rows|compression|device|dtype|field|force|key|memory|offset|reserve|resize|row|shape|size|"
    "split|storage_options|stored_dtype|strict|unpack|wait_for"
)


def with_flags(message: str) -> str:
    """A path such as split=train/x.npy stays as the user gave it."""
    typed = "".join(f"{re.escape(word)}|" for word in sys.argv[1:] if re.search(r"\w=.*[/.]", word))
    message = re.sub(r"gpuslab\.configure\((\w+)=\.\.\.\)", lambda call: f"GPUSLAB_{call[1].upper()}", message)
    message = re.sub(r"(--\w+) or \w+=(True)?", r"\1", message).replace("={'anon': True}", """='{"anon": true}'""")
    message = message.replace("unpack=False", "--no-unpack")
    message = re.sub(r"gpuslab\.info\(path\)", "gpuslab info PATH", message)
    return re.sub(rf"{typed}(?<![^\s])({_ARGUMENTS})=(True\b|(?=([\w'\"(\[-])))?", _as_flag, message)


def _as_flag(match: re.Match[str]) -> str:
    return f"--{match[1].replace('_', '-')}{' ' * bool(match[3])}" if match[1] else match[0]
