"""The loops that go row by row. Importing this module compiles them."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array


@compiled("int64[:, ::1](int64[::1], int64[:, ::1], int64[:, ::1], boolean)")
def replay(slots: Array, events: Array, questions: Array, select: bool) -> Array:
    """Answer a line of questions at each turn, about a sorted table from which rows come and go.

    ``slots`` are the ascending places of those rows, which start absent. An event is a turn, a
    position in ``slots`` and a change of absence. A question is how many rows are present before a
    place; or, to ``select``, the place of the row that has so many before it.
    """
    size, done, answers = len(slots), 0, np.empty_like(questions)
    top, positions = 1 << int(np.log2(size + 1)), np.arange(size + 1)
    absent = (positions & -positions).astype(np.int32)  # A Fenwick tree of ones.
    for turn in range(len(questions)):
        while done < len(events) and events[done, 0] <= turn:
            at = events[done, 1] + 1
            while at <= size:
                absent[at] += events[done, 2]
                at += at & -at
            done += 1
        for column in range(questions.shape[1]):
            asked, at, gaps, step = questions[turn, column], 0, 0, top
            while step:
                if at + step <= size:
                    more = absent[at + step]
                    passed = slots[at + step - 1] < asked + select * (gaps + more)
                    at, gaps = at + passed * step, gaps + passed * more
                step >>= 1
            answers[turn, column] = asked + gaps if select else asked - gaps
    return answers


@compiled(
    "float64[:, ::1](float64[::1], int64[::1], float64[::1], float64[::1], int64[:, ::1], int64, "
    "float64, float64, float64, float64, float64)"
)
def steer(
    values: Array,
    codes: Array,
    missed: Array,
    needed: Array,
    asked: Array,
    delay: int,
    error: float,
    step: float,
    patience: float,
    lowest: float,
    highest: float,
) -> Array:
    """See `Control.steer`. The rows that were waiting come first in ``codes`` and ``missed``."""
    first, known, seen = len(codes) - len(needed), 0, np.empty(asked.shape)
    waiting = np.bincount(codes[:first], minlength=len(values))
    for row in range(first, len(codes) + 1):
        while known <= row - delay:
            code = codes[known]
            size = step / (waiting[code] + patience) if patience else step
            if not np.isnan(missed[known]):
                moved = values[code] + size * (missed[known] - error)
                values[code] = min(max(moved, lowest), highest)
            waiting[code] -= 1
            known += 1
        if row < len(codes):
            for column, code in enumerate(asked[row - first]):
                seen[row - first, column] = values[code]
            need = needed[row - first]
            missed[row] = need if np.isnan(need) else values[codes[row]] <= need
            waiting[codes[row]] += 1
    return seen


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
