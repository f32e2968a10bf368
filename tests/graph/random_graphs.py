"""Random graphs. The same seed gives the same graph and data, whatever makes their shared variables."""

import numpy as np

from tests.support.framework import T, scan, sigmoid, softmax, theano

SHAPES = [(66, 4, 6), (36, 6, 6), (12, 12, 12), (47, 5, 2)]
DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]


class Draw:
    """The steps that suit any dtype. Each is a method `by_...`, which gives a value and its shape, or None."""

    def __init__(self, seed, dataset, index):
        self.random, self.dataset, self.index = np.random.RandomState(seed), dataset, index
        self.givens = {}
        shape = self.pick(SHAPES)
        self.made = [(self.data(shape, self.pick(["plainly", "plainly", "by a slice", "by givens"])), shape)]

    def pick(self, options):
        return options[self.random.randint(len(options))]

    def values(self, shape):
        raise NotImplementedError

    def data(self, shape, way="plainly"):
        if way == "by a slice":
            return self.dataset(self.values((shape[0] + 3, *shape[1:])))[2:-1]
        variable = self.dataset(self.values(shape))
        if way == "by givens":
            self.givens[variable] = self.dataset(self.values(shape))
        return variable

    def beside(self, shape):
        """Other data of this shape: a dataset, or an ordinary shared variable."""
        return self.pick([self.dataset, theano.shared])(self.values(shape))

    def grow(self):
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("by_")]
        for _ in range(self.random.randint(2, 8)):
            value, shape = self.pick(self.made[-3:])
            made = self.pick(steps)(value, shape, self.random.randint(len(shape))) if shape else None
            self.made += [made] if made else []
        return self.made[-1]

    def reduced(self, names, value, shape, axis):
        axes = sorted({axis, self.pick([axis, axis, *range(len(shape))])})
        return getattr(value, self.pick(names))(axes), tuple(n for k, n in enumerate(shape) if k not in axes)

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

    def choice(self, axis):
        """A symbolic index along an axis of three positions or more, and the same for NumPy."""
        i = self.index
        ways = [(slice(1, None),) * 2, (slice(None, None, -1),) * 2, (slice(i, i + 2), slice(1, 3)), (i, 1)]
        ways += [(np.array([2, 0, 2]),) * 2, (T.stack([i, -i]), [1, -1]), (slice(i - 1, None, 2), slice(0, None, 2))]
        return [(slice(None),) * axis + (entry,) for entry in self.pick(ways)]

    def by_slicing(self, value, shape, axis):
        ours, plain = self.choice(axis)
        return (value[ours], np.empty(shape)[plain].shape) if shape[axis] > 2 else None

    def by_broadcast_indices(self, value, shape, axis):
        if len(shape) < 2:
            return None
        rows, n = T.arange(value.shape[0]), shape[0]
        columns = self.random.randint(0, shape[1], self.pick([(1, 3), (n, 1), (n, 2), (2,)]))
        if columns.shape == (n, 2):
            return value[rows[:, None], self.dataset(columns)], (n, 2, *shape[2:])
        return value[rows[:, None], columns], (n, columns.shape[-1], *shape[2:])

    def by_joining(self, value, shape, axis):
        return T.concatenate([value, value[::-1]], axis), tuple(n * (1 + (k == axis)) for k, n in enumerate(shape))

    def by_scan_by_closure(self, value, shape, axis):
        if shape[0] < 5:
            return None
        return scan(lambda k: value[k * 2 : k * 2 + 2].max(0), T.arange(2) + self.index - 1), (2, *shape[1:])


class Exact(Draw):
    """Any dtype with its extreme values, through Ops that round little or not at all."""

    def __init__(self, seed, dataset, index):
        self.dtype = np.dtype(DTYPES[seed // 3 % len(DTYPES)])
        super().__init__(seed, dataset, index)

    def values(self, shape):
        values = self.random.randint(0 if self.dtype.kind in "bu" else -3, 4, shape).astype(self.dtype)
        if self.dtype.kind == "f":
            extremes = self.pick([[np.inf, 0.5], [-np.inf, np.inf], [2.0**20, -0.0], [np.nan, -np.inf]])
        else:
            extremes = [0, 0] if self.dtype.kind == "b" else [np.iinfo(self.dtype).min, np.iinfo(self.dtype).max]
        for extreme in extremes * 3:
            values.flat[self.random.randint(values.size)] = extreme
        return values

    def by_reducing(self, value, shape, axis):
        names = ["sum", "max", "min", "any", "all", "argmax", "argmin"] + ["prod"] * ("int" in value.dtype)
        return self.reduced(names[:2] + names[3:6] if value.dtype == "bool" else names, value, shape, axis)

    def by_comparing(self, value, shape, axis):
        other = self.pick([value.max(axis, keepdims=True), self.beside(shape)])
        return T.switch(self.pick([T.eq, T.lt])(value, other), value, other.astype(value.dtype)[::-1]), shape

    def by_adding(self, value, shape, axis):
        other = self.beside(shape)
        return (value + other, shape) if value.dtype == other.dtype != "bool" else None

    def results(self):
        return [self.grow()[0], self.made[len(self.made) // 2][0]]


class Smooth(Draw):
    """Models in float64, and their gradients."""

    def __init__(self, seed, dataset, index):
        self.weights = []
        super().__init__(seed, dataset, index)

    def values(self, shape):
        return self.random.normal(size=shape)

    def weight(self, *shape):
        self.weights.append(theano.shared(self.random.normal(0, 0.5, shape)))
        return self.weights[-1]

    def labels(self, n_rows):
        return self.pick([self.dataset, self.dataset, theano.shared])(self.random.randint(0, 2, n_rows))

    def by_function(self, value, shape, axis):
        return self.pick([T.tanh, T.sin, lambda v: v * v, lambda v: v / v.shape[axis]])(value), shape

    def by_combining(self, value, shape, axis):
        others = [other for other, its_shape in self.made if its_shape == shape]
        factors = [*others, self.weight(*shape), self.beside(shape), T.ones(value.shape, "float64")]
        return value * self.pick(factors) + others[0], shape

    def by_reducing(self, value, shape, axis):
        return self.reduced(["sum", "mean", "max", "min", "var"], value, shape, axis)

    def by_centring(self, value, shape, axis):
        return value - getattr(value, self.pick(["mean", "max", "var"]))(axis, keepdims=True), shape

    def by_log_sum_exp(self, value, shape, axis):
        return T.log(T.exp(T.tanh(value) * 9).sum(axis)), shape[:axis] + shape[axis + 1 :]

    def by_product(self, value, shape, axis):
        return T.tensordot(value, self.weight(shape[axis], 3), [[axis], [0]]), (*shape[:axis], *shape[axis + 1 :], 3)

    def by_product_with_itself(self, value, shape, axis):
        axes = [k for k in self.random.permutation(len(shape)).tolist() if k != axis]
        n = shape[axis]
        return (T.tensordot(value, value + 1, [axes, axes]) / 30, (n, n)) if axes and n < 70 else None

    def by_mixing_along_an_axis(self, value, shape, axis):
        return self.pick([T.cumsum, T.sort])(value, axis), shape

    def by_writing(self, value, shape, axis):
        ours, plain = self.choice(axis)
        write = self.pick([T.inc_subtensor, T.set_subtensor])
        return (write(value[ours], self.weight(*np.empty(shape)[plain].shape[1:])), shape) if shape[axis] > 2 else None

    def by_likelihood(self, value, shape, axis):
        if len(shape) != 2 or shape[1] < 2:
            return None
        y = self.labels(shape[0])
        return T.log(softmax(value))[T.arange(y.shape[0]), y], shape[:1]

    def by_scan(self, value, shape, axis):
        if len(shape) < 2:
            return None
        w = self.weight(shape[-1])
        steps = [lambda x, h: T.tanh(h * w + x), lambda x, h: (h - h.mean(0, keepdims=True)) / 2 + x * w]
        return scan(self.pick(steps), value, T.zeros(value.shape[1:], "float64")), shape

    def by_scan_that_flattens(self, value, shape, axis):
        if len(shape) != 3:
            return None
        start = T.zeros((value.shape[1] * value.shape[2],), "float64")
        return scan(lambda x, h: h / 2 + x.flatten(), value, start), (shape[0], shape[1] * shape[2])

    def confident_loss(self, value, shape):
        """Its probabilities round to 0 and 1, so only the frameworks' stable forms are finite."""
        y, scores = self.labels(shape[0]), T.tanh(value.reshape((shape[0], -1))).dot(self.weight(np.prod(shape[1:]), 3))
        p = sigmoid(scores[:, 0] * 900)
        losses = [-T.log(softmax(scores * 900))[T.arange(y.shape[0]), y], -y * T.log(p) - (1 - y) * T.log(1 - p)]
        return self.pick(losses)[self.pick([slice(None), slice(self.index, self.index + 2)])].mean() / 900

    def results(self):
        value, shape = self.grow()
        is_confident = len(shape) > 1 and self.random.randint(4) == 0
        cost = self.confident_loss(value, shape) if is_confident else T.sin(value).mean()
        wanted = self.pick([[], self.weights, self.weights, [*self.weights, self.made[0][0]]])
        return [value, cost, *theano.grad(cost, wanted, disconnected_inputs="ignore")]
