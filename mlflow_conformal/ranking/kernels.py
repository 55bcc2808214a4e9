"""A tracker's loop over the rows. Importing this module compiles it."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

# The columns of a state.
ASKED, LEARNT, MEAN, VARIANCE, SURPRISE, TAIL = range(6)
# The regressions forget over so many rows. The start of each is worth so many.
_HORIZON, _PRIOR = 3000.0, (20.0, 50.0)
# Predictions count as at most so many standard deviations away, once that is known.
_FAR, _SETTLED = 5.0, 20
# Then one distance in a hundred exceeds the tail.
_TAIL_DECAY = 2 ** (-1 / 99)
# A run of scores beyond so many spreads is a change, and says little about later tails.
_BURST, _BURST_ROWS = 2.5, 4.0
_LEAST_SPREAD, _MOST_LAG = 0.1, 1.4
_MATRIX = "float64[:, ::1]"


@compiled("int64[::1](float64[:, ::1], float64[:, ::1])")
def _cells_of(memories: Array, note: Array) -> Array:
    """The cell of each memory that a row belongs to."""
    cells, start = np.empty(len(memories), np.int64), 0
    for k in range(len(memories)):
        period = int(memories[k, 0])
        cells[k] = start + (int(note[0, -1]) % period if period > 0 else int(note[1, -1] * -period))
        start += abs(period)
    return cells


@compiled(f"void({_MATRIX}, {_MATRIX}, {_MATRIX}, float64[::1], float64, {_MATRIX})")
def _ask(
    memories: Array, cells: Array, weights: Array, state: Array, h: float, note: Array
) -> None:
    """Note what each memory expects, the centre and the spread, and the row's turn and bin."""
    standard = (h - state[MEAN]) / np.sqrt(state[VARIANCE]) if state[VARIANCE] > 0 else 0.0
    note[0, -1], note[1, -1] = state[ASKED], min(max((standard + 2) / 4.5, 0), 0.999)
    for k, cell in enumerate(_cells_of(memories, note)):
        for part in range(2):  # A cell with few rows leans on the first memory.
            rows = cells[cell, 0]
            note[part, k] = (rows * cells[cell, part + 1] + cells[0, part + 1]) / (rows + 1)
            note[part, -2] += weights[part, k] * note[part, k]
    # A mean of the memories cannot overshoot after a change, as a sum fitted during it would.
    note[1, -2] /= max(weights[1].sum(), 1e-9)
    note[1, -2] = max(note[1, -2], _LEAST_SPREAD * cells[0, 2], 1e-150)


@compiled(
    f"void({_MATRIX}, {_MATRIX}, float64[:, :, ::1], {_MATRIX}, float64[::1], float64, float64, "
    f"{_MATRIX})",
    error_model="numpy",
)
def _learn(
    memories: Array,
    cells: Array,
    sums: Array,
    weights: Array,
    state: Array,
    h: float,
    score: float,
    note: Array,
) -> None:
    """Add a row to the memories, and take both regressions one Gauss–Seidel sweep on."""
    state[LEARNT] += 1
    rows, step, n = min(state[LEARNT], _HORIZON), h - state[MEAN], len(memories)
    if rows > _SETTLED and state[VARIANCE] > 0:
        step = np.sign(step) * min(abs(step), _FAR * np.sqrt(state[VARIANCE]))
    state[MEAN] += step / rows
    state[VARIANCE] += (step**2 * (1 - 1 / rows) - state[VARIANCE]) / rows
    center, spread = note[0, -2], note[1, -2]
    # One wild label must not move the memories far. The limit doubles with each that follows.
    distance, tail = abs(score - center), state[TAIL] or abs(score - center)
    state[TAIL] = tail * (2.0 if distance > tail else _TAIL_DECAY if distance > tail / 1e3 else 1.0)
    distance = min(distance, 2 * tail)
    targets = (center + np.sign(score - center) * distance, distance)
    for k, cell in enumerate(_cells_of(memories, note)):
        cells[cell, 0] += 1
        for part in range(2):
            change = targets[part] - cells[cell, part + 1]
            cells[cell, part + 1] += change / min(cells[cell, 0], memories[k, 1])
    # The slowest memory would take thousands of rows to notice that the errors have shrunk.
    cells[0, 2] = min(cells[0, 2], _MOST_LAG * cells[1, 2])
    for part in range(2):
        # Huber's weight, for outliers. A spread that proved far too small is no unit.
        weight = min(1.0, (1 + part) * spread / targets[1]) / max(spread, cells[1, 2] / 2) ** 2
        for a in range(n):
            fitted = 0.0
            for b in range(n + 1):
                product = weight * note[part, a] * (note[part, b] if b < n else targets[part])
                sums[part, a, b] += product - sums[part, a, b] / _HORIZON
                fitted += sums[part, a, b] * weights[part, b] if b < n and b != a else 0.0
            pull = _PRIOR[part] * 0.5 * (a < 2)
            best = (sums[part, a, n] - fitted + pull) / (sums[part, a, a] + _PRIOR[part])
            weights[part, a] = min(max(best, part - 1.0), 1.5)


@compiled(
    "void(float64[:, ::1], float64[:, :, ::1], float64[:, :, :, ::1], float64[:, :, ::1], "
    "float64[:, ::1], int64[::1], float64[:, ::1], float64[:, :, ::1], int64, int64)"
)
def track(
    memories: Array,
    cells: Array,
    sums: Array,
    weights: Array,
    state: Array,
    codes: Array,
    rows: Array,
    notes: Array,
    first: int,
    delay: int,
) -> None:
    """See `Tracker.follow`. ``rows`` holds the predictions, the scores, and room to keep them."""
    known = 0
    for row in range(first, len(codes) + 1):
        while delay and known <= row - delay:
            at, (h, score) = codes[known], rows[:2, known]
            _learn(memories, cells[at], sums[at], weights[at], state[at], h, score, notes[known])
            known += 1
        if row < len(codes):
            at = codes[row]
            _ask(memories, cells[at], weights[at], state[at], rows[0, row], notes[row])
            if delay:
                score = (rows[1, row] - notes[row, 0, -2]) / notes[row, 1, -2]
                rows[2, row] = score / max(state[at, SURPRISE] / _BURST, 1.0)
                surprise = min(abs(score), _FAR * max(state[at, SURPRISE], _BURST))
                state[at, SURPRISE] += (surprise - state[at, SURPRISE]) / _BURST_ROWS
                state[at, ASKED] += 1
