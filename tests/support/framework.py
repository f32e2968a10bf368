"""Theano, or PyTensor under Theano's names, whichever the environment has."""

import importlib.util

import pytest

IS_THEANO = importlib.util.find_spec("theano") is not None
theano = importlib.import_module("theano" if IS_THEANO else "pytensor")
T = importlib.import_module(f"{theano.__name__}.tensor")
ifelse = importlib.import_module(f"{theano.__name__}.ifelse").ifelse

DEVICE = theano.config.device if IS_THEANO else "cpu"
ON_NUMBA = "Numba" in type(theano.compile.mode.get_default_mode().linker).__name__
softmax = T.nnet.softmax if IS_THEANO else lambda scores: T.special.softmax(scores, axis=-1)
change_flags = theano.configparser.change_flags if IS_THEANO else theano.config.change_flags
theano_only = pytest.mark.skipif(not IS_THEANO, reason="PyTensor has no such feature")


def scan(*arguments, **options):
    return (
        theano.scan(*arguments, **options)[0] if IS_THEANO else theano.scan(*arguments, **options, return_updates=False)
    )


def at_once(variable):
    """The same values, through an Op that gpuslab doesn't split."""
    return T.extra_ops.cpu_contiguous(variable)


def on_device(variable):
    return variable.transfer("cpu" if DEVICE == "cpu" else None) if IS_THEANO else variable
