"""Random graphs on a dataset give what they give on `theano.shared`, or are refused as too large."""

import os

import numpy as np
import pytest

import gpuslab
from tests.graph.framework import DEVICE, IS_THEANO, T, change_flags, scan, softmax, theano
from tests.support import examples, write_npy

N = 66
N_GRAPHS = int(os.environ.get("GPUSLAB_TEST_GRAPHS") or examples(40 if IS_THEANO else 12))
UNUSED = {"on_unused_input": "ignore"}
# No two graphs share their C code, and compiling it would take most of the time.
QUICKLY = {"mode": theano.compile.Mode("vm" if IS_THEANO else "py", "fast_run"), "cxx": ""}

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the graphs are split alike on every device")


class Draw:
    """Builds the same graph for the same seed, whatever the variables that it starts from."""

    def __init__(self, seed, x, y, index):
        self.random, self.y, self.index, self.weights = np.random.RandomState(seed), y, index, []
        self.made = [(x, (N, 4, 6))]

    def pick(self, options):
        return options[self.random.randint(len(options))]

    def weight(self, *shape):
        self.weights.append(theano.shared(self.random.normal(0, 0.5, shape)))
        return self.weights[-1]

    def grow(self):
        value, shape = self.pick(self.made[-3:])
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("by_")]
        made = self.pick(steps)(value, shape, self.random.randint(len(shape))) if shape else None
        self.made += [made] if made else []

    def by_function(self, value, shape, axis):
        return self.pick([T.tanh, T.sin, lambda v: v * v, lambda v: v / v.shape[axis]])(value), shape

    def by_combining(self, value, shape, axis):
        others = [other for other, its_shape in self.made if its_shape == shape]
        return value * self.pick([*others, self.weight(*shape), T.ones(value.shape, "float64")]) + others[0], shape

    def by_reducing(self, value, shape, axis):
        name = self.pick(["sum", "mean", "max", "min", "var"])
        return getattr(value, name)(axis), shape[:axis] + shape[axis + 1 :]

    def by_centring(self, value, shape, axis):
        return value - getattr(value, self.pick(["mean", "max", "var"]))(axis, keepdims=True), shape

    def by_transposing(self, value, shape, axis):
        order = self.random.permutation(len(shape)).tolist()
        return value.dimshuffle(order), tuple(shape[k] for k in order)

    def by_reshaping(self, value, shape, axis):
        if axis + 1 < len(shape):
            new = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        elif shape[axis] % 2 == 0 and shape[axis] > 2:
            new = (*shape[:axis], *self.pick([(2, shape[axis] // 2), (shape[axis] // 2, 2)]))
        else:
            return None
        return value.reshape([-1 if k == axis else n for k, n in enumerate(new)]), new

    def by_product(self, value, shape, axis):
        return T.tensordot(value, self.weight(shape[axis], 3), [[axis], [0]]), (*shape[:axis], *shape[axis + 1 :], 3)

    def by_product_with_itself(self, value, shape, axis):
        return (value.T.dot(value) / shape[0], (shape[1], shape[1])) if len(shape) == 2 else None

    def by_slicing(self, value, shape, axis):
        ways = [(slice(1, None),) * 2, (slice(None, None, -1),) * 2, (slice(self.index, self.index + 2), slice(1, 3))]
        ways += [(self.index, 1), (np.array([2, 0, 2]),) * 2]
        ours, plain = ((slice(None),) * axis + (entry,) for entry in self.pick(ways))
        return (value[ours], np.empty(shape)[plain].shape) if shape[axis] > 2 else None

    def by_mixing_along_an_axis(self, value, shape, axis):
        return self.pick([T.cumsum, T.sort])(value, axis), shape

    def by_likelihood(self, value, shape, axis):
        if len(shape) == 2 and shape[0] == N and shape[1] > 1:
            return T.log(softmax(value))[T.arange(self.y.shape[0]), self.y], (N,)
        return None

    def by_scan(self, value, shape, axis):
        if len(shape) < 2:
            return None
        w = self.weight(shape[-1])
        steps = [lambda x, h: T.tanh(h * w + x), lambda x, h: (h - h.mean(0, keepdims=True)) / 2 + x * w]
        return scan(self.pick(steps), value, T.zeros(value.shape[1:], "float64")), shape

    def results(self):
        for _ in range(self.random.randint(2, 8)):
            self.grow()
        value, shape = self.made[-1]
        cost = T.sin(value).mean()
        gradients = theano.grad(cost, self.weights, disconnected_inputs="ignore") if self.random.randint(2) else []
        return [value, cost, *gradients, *([value.argmax(0)] if shape and len(self.made) < 3 else [])]


@pytest.mark.parametrize("seed", range(N_GRAPHS))
def test_against_theano_shared(tmp_path, seed):
    random, i = np.random.RandomState(seed), T.lscalar()
    data, labels = random.normal(size=(N, 4, 6)), random.randint(0, 2, N)
    with change_flags(**QUICKLY):
        plain = theano.function([i], Draw(seed, theano.shared(data), theano.shared(labels), i).results(), **UNUSED)(1)
        for budget in (data.nbytes // 4, data.nbytes * 4):
            gpuslab.configure(memory=budget)
            results = Draw(seed, gpuslab.load(write_npy(tmp_path, data)), gpuslab.load(labels), i).results()
            try:
                ours = theano.function([i], results, **UNUSED)(1)
            except gpuslab.errors.TooLargeError:
                assert budget < data.nbytes
                continue
            for one, other in zip(ours, plain):
                assert (one.shape, one.dtype) == (other.shape, other.dtype)
                np.testing.assert_allclose(one, other, rtol=1e-7, atol=1e-9)
