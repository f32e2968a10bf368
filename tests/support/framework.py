"""Theano, or one of its heirs under Theano's names, whichever the environment has."""

import importlib.util

import pytest

theano = importlib.import_module(next(filter(importlib.util.find_spec, ["theano", "aesara", "pytensor"])))
T = importlib.import_module(f"{theano.__name__}.tensor")
ifelse = importlib.import_module(f"{theano.__name__}.ifelse").ifelse

IS_THEANO = hasattr(theano, "gof")  # and not a fork of it
IS_PYTENSOR = theano.__name__ == "pytensor"
if not IS_PYTENSOR:
    importlib.import_module(f"{theano.__name__}.tensor.nnet")  # Aesara doesn't by itself

DEVICE = getattr(theano.config, "device", "cpu")
ON_NUMBA = "Numba" in type(theano.compile.mode.get_default_mode().linker).__name__
softmax = T.nnet.softmax if theano.__name__ == "theano" else lambda scores: T.special.softmax(scores, axis=-1)
sigmoid = T.nnet.sigmoid if theano.__name__ == "theano" else T.sigmoid
change_flags = theano.configparser.change_flags if IS_THEANO else theano.config.change_flags
if IS_THEANO:
    Apply, Op, clone, roots_of = theano.Apply, theano.Op, theano.clone, theano.gof.graph.inputs
else:
    Apply, Op = theano.graph.basic.Apply, theano.graph.op.Op
    clone = (
        theano.clone if theano.__name__ == "theano" else (theano.graph.replace if IS_PYTENSOR else theano).clone_replace
    )
    roots_of = (theano.graph.traversal if IS_PYTENSOR else theano.graph.basic).graph_inputs
theano_only = pytest.mark.skipif(not IS_THEANO, reason="Theano's heirs have no such feature")
not_on_pytensor = pytest.mark.skipif(IS_PYTENSOR, reason="PyTensor has no such feature")


def scan(*arguments, **options):
    if IS_PYTENSOR:
        return theano.scan(*arguments, **options, return_updates=False)
    return theano.scan(*arguments, **options)[0]


def mrg_stream(seed):
    module = importlib.import_module(f"{theano.__name__}.sandbox.rng_mrg")
    return (module.MRG_RandomStreams if IS_THEANO else module.MRG_RandomStream)(seed)


def numpy_stream(seed):
    return (T.shared_randomstreams.RandomStreams if IS_THEANO else T.random.utils.RandomStream)(seed)


def at_once(variable):
    """The same values, through an Op that gpuslab doesn't split."""
    return T.extra_ops.cpu_contiguous(variable)


def on_device(variable):
    return variable.transfer("cpu" if DEVICE == "cpu" else None) if theano.__name__ == "theano" else variable
