"""The loops that go row by row. Importing this module compiles them."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array


@compiled("int64[:, ::1](int64[::1], int64, int64[:, ::1], boolean)")
def replay(slots: Array, window: int, questions: Array, select: bool) -> Array:
    """Add rows in order of arrival, keeping the last ``window``, and answer questions in between.

    ``slots`` are the rows' places in sorted order. The last rows each have a line of questions,
    answered before the row is added: how many kept rows lie before a place; or, to ``select``,
    the place of the kept row that has so many before it. A Fenwick tree holds the counts.
    """
    size, first = len(slots), len(slots) - len(questions)
    tree, answers = np.zeros(size + 1, np.int32), np.empty_like(questions)
    top = 1 << int(np.log2(size + 1))
    for row in range(max(first - window, 0), size):
        for column in range(questions.shape[1] if row >= first else 0):
            left, answer, step = questions[row - first, column], 0, top
            while select and step:
                if answer + step <= size:
                    passed = tree[answer + step] <= left
                    left, answer = left - passed * tree[answer + step], answer + passed * step
                step >>= 1
            while not select and left:
                answer, left = answer + tree[left], left & (left - 1)
            answers[row - first, column] = answer
        for changed, change in ((row, 1), (row - window, -1)):
            place = slots[changed] + 1 if changed >= max(first - window, 0) else size + 1
            while place <= size:
                tree[place] += change
                place += place & -place
    return answers


@compiled("float64[::1](float64[::1], float64[::1], float64)")
def jumper(p: Array, slopes: Array, jump: float) -> Array:
    """The Simple Jumper's log capital."""
    shares, capital, total = np.full(len(slopes), 1 / len(slopes)), np.empty(len(p)), 0.0
    for step in range(len(p)):
        gain = 0.0
        for bet in range(len(slopes)):
            shares[bet] *= 1 + slopes[bet] * (p[step] - 0.5)
            gain += shares[bet]
        for bet in range(len(slopes)):
            shares[bet] = shares[bet] * (1 - jump) / gain + jump / len(slopes)
        capital[step] = total = total + np.log(gain)
    return capital


@compiled(
    "float64[::1](float64[::1], float64[::1], float64[::1], float64[::1], float64)",
    error_model="numpy",
    fastmath={"reassoc"},
)
def step_bets(p: Array, a: Array, b: Array, stakes: Array, memory: float) -> Array:
    """The log capital of bets that a share ``b`` of the p-values, not ``a``, is at most ``a``.

    Before each step, ``exp(stakes[step])`` is spread over the bets. With a finite ``memory``, each
    ``a`` drifts towards its ``b`` as if that many earlier rows were being diluted.
    """
    shares, capital, total = np.zeros(len(a)), np.empty(len(p)), -np.inf
    for step in range(len(p)):
        staked = np.logaddexp(total, stakes[step])
        old, new = np.exp(total - staked), np.exp(stakes[step] - staked) / len(a)
        drift, gain = step / (memory + step), 0.0
        for bet in range(len(a)):
            edge = a[bet] + drift * (b[bet] - a[bet])
            won, odds = (b[bet], edge) if p[step] <= edge else (1 - b[bet], 1 - edge)
            shares[bet] = (shares[bet] * old + new) * won / odds
            gain += shares[bet]
        shares *= 1 / gain
        capital[step] = total = staked + np.log(gain)
    return capital
