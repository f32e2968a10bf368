"""Random chains of the operations that stay lazy. Each link works on a lazy array and on an ndarray alike."""

import operator

import numpy as np

DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bool"]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, np.subtract, np.multiply]


def subset(array, rows):
    return array[rows] if isinstance(array, np.ndarray) else array.subset(rows)


def _link(random, like):
    def one_of(choices):
        return choices[random.randint(len(choices))]

    def some_slice(length):
        return one_of([slice(None), slice(None, None, -1), slice(length // 3, None), slice(None, None, 2)])

    n_rows, row_shape = len(like), like.shape[1:]
    dtype = one_of([each for each in DTYPES if like.dtype.kind != "f" or "float" in each])  # others are undefined
    order = (0, *(1 + random.permutation(len(row_shape))).tolist())
    shape = one_of([(-1,), (1, -1), row_shape[::-1], (*row_shape, 1)])
    index = (some_slice(n_rows), *(one_of([some_slice(n), some_slice(n), -1]) for n in row_shape))
    rows = one_of([random.randint(-n_rows, n_rows, n_rows), np.append(True, random.rand(n_rows - 1) < 0.8)])
    lengths = [one_of([n, n, 1]) for n in (1, *row_shape)][random.randint(like.ndim) :]
    values = random.randint(1, 100, lengths).astype(one_of(DTYPES))
    operand = one_of([3, 100, 0.5, 255.0, np.float32(255), np.float64(0.1), np.int16(300), values, values, values])
    function = one_of(OPERATORS)
    return one_of(
        [
            lambda a: a.astype(dtype),
            lambda a: a.transpose(order),
            lambda a: a.reshape(n_rows, *shape),
            lambda a: a[index],
            lambda a: subset(a, rows),
            lambda a: np.concatenate([a, a[:5]]),
            lambda a: np.concatenate([a[2:], a[..., ::-1], a[:3] * 2]),
            lambda a: function(a, operand),
            lambda a: function(a, operand),
            lambda a: function(operand, a),
            one_of([operator.neg, abs, lambda a: a**2, lambda a: a % 7]),
        ]
    )


def chained(seed, lazy, expected, length=6):
    """The lazy array and the ndarray after the same random operations."""
    random = np.random.RandomState(seed)
    for _ in range(length):
        link = _link(random, expected)
        try:
            with np.errstate(all="ignore"):
                expected = link(expected)
        except TypeError:  # bools have no minus
            continue
        lazy = link(lazy)
    return lazy, expected
