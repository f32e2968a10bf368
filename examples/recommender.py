"""A next-item recommender in plain Theano, with a table of items and one of Adagrad's sums.

Usage: python -m gpuslab.auto recommender.py [ITEMS [WIDTH]]. With 4000000 and 256, each table takes 4 GB.
"""

import sys

import numpy as np
import theano
import theano.tensor as T

BATCH, NEGATIVES, STEPS, RATE = 64, 128, 300, np.float32(0.3)


def clicks(random, n_items, count):
    """Pairs of items, of which the second has the first's number but for the last bit. Few items get most clicks."""
    seen = (random.zipf(1.3, count) - 1) % (n_items // 2 * 2)
    return seen, seen ^ 1


def main(n_items, width):
    random = np.random.default_rng(0)
    start = random.standard_normal((n_items, width), "float32")
    start *= 0.1
    items = theano.shared(start, "items", borrow=True)
    squares = theano.shared(np.zeros((n_items, width), "float32"), "squares", borrow=True)
    turn = theano.shared(random.normal(0, 0.1, (width, width)).astype("float32"), "turn")

    seen, following, others = T.lvectors("seen", "following", "others")
    ids = T.concatenate([seen, following, others])
    rows = items[ids]
    queries, targets, negatives = T.tanh(rows[:BATCH].dot(turn)), rows[BATCH : 2 * BATCH], rows[2 * BATCH :]
    margins = (queries * targets).sum(1, keepdims=True) - queries.dot(negatives.T)
    loss = T.log1p(T.exp(-margins)).mean()

    gradient, turn_gradient = T.grad(loss, [rows, turn])
    new_squares = T.inc_subtensor(squares[ids], gradient**2)
    change = -RATE * gradient / T.sqrt(new_squares[ids] + np.float32(1e-6))
    updates = [(items, T.inc_subtensor(rows, change)), (squares, new_squares), (turn, turn - RATE * turn_gradient)]
    train = theano.function([seen, following, others], loss, updates=updates)

    scores = T.tanh(items[seen].dot(turn)).dot(items.T)
    recommend = theano.function([seen], T.argsort(-scores, 1)[:, :20])

    for epoch in range(1, 4):
        losses = [train(*clicks(random, n_items, BATCH), random.integers(0, n_items, NEGATIVES)) for _ in range(STEPS)]
        asked, wanted = clicks(random, n_items, BATCH)
        recall = (recommend(asked) == wanted[:, None]).any(1).mean()
        print(f"epoch {epoch}: loss {np.mean(losses):.6f}, recall at 20 {recall:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]), *(20_000, 32)[len(sys.argv) - 1 :])
