"""A device's own errors, raised again with what they mean."""

from __future__ import annotations

import functools
import traceback
from typing import Callable, TypeVar, cast

from gpuslab.errors import DeviceError, DeviceMemoryError

Function = TypeVar("Function", bound=Callable[..., object])


def diagnosed(function: Function) -> Function:
    """A decorator that raises pygpu's errors as `DeviceError` or `DeviceMemoryError`, with their diagnosis."""

    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if not type(error).__module__.startswith("pygpu"):
                raise
            from gpuslab.diagnosis.causes import CONTEXT_LOST, SETUP, UNKNOWN
            from gpuslab.diagnosis.diagnose import diagnose

            diagnosis = diagnose(
                "".join(traceback.format_exception(type(error), error, error.__traceback__, chain=False))
            )
            kind = DeviceError if diagnosis.kind in (CONTEXT_LOST, SETUP, UNKNOWN) else DeviceMemoryError
            raise kind(f"{error}\n{diagnosis}") from error

    return cast(Function, call)
