"""A tracker's loop over the rows. Importing this module compiles it."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

# The columns of a state.
ASKED, LEARNT, MEAN, VARIANCE = range(4)
# The regressions forget over so many rows, and their start is worth so many.
_HORIZON, _PRIOR = 3000.0, 50.0
_LEAST_SPREAD = 0.1
_CATEGORY = "float64[:, ::1], float64[:, ::1], float64[:, :, ::1], float64[:, ::1], float64[::1]"


@compiled("int64[::1](float64[:, ::1], float64[:, ::1])")
def _cells_of(memories: Array, note: Array) -> Array:
    """The cell of each memory that a row belongs to."""
    cells, start = np.empty(len(memories), np.int64), 0
    for k in range(len(memories)):
        period = int(memories[k, 0])
        cells[k] = start + (int(note[0, -1]) % period if period > 0 else int(note[1, -1] * -period))
        start += abs(period)
    return cells


@compiled(f"void({_CATEGORY}, float64, float64[:, ::1])")
def _ask(
    memories: Array, cells: Array, sums: Array, weights: Array, state: Array, h: float, note: Array
) -> None:
    """Note what each memory expects, the centre and the spread, and the row's turn and bin."""
    standard = (h - state[MEAN]) / np.sqrt(state[VARIANCE]) if state[VARIANCE] > 0 else 0.0
    note[0, -1], note[1, -1] = state[ASKED], min(max((standard + 2) / 4.5, 0), 0.999)
    for k, cell in enumerate(_cells_of(memories, note)):
        for part in range(2):  # A cell with few rows leans on the first memory.
            rows = cells[cell, 0]
            note[part, k] = (rows * cells[cell, part + 1] + cells[0, part + 1]) / (rows + 1)
            note[part, -2] += weights[part, k] * note[part, k]
    note[1, -2] = max(note[1, -2], _LEAST_SPREAD * cells[0, 2], 1e-150)


@compiled(f"void({_CATEGORY}, float64, float64, float64[:, ::1])", error_model="numpy")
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
    state[MEAN] += step / rows
    state[VARIANCE] += (step * (h - state[MEAN]) - state[VARIANCE]) / rows
    center, spread = note[0, -2], note[1, -2]
    targets = (score, abs(score - center))
    for k, cell in enumerate(_cells_of(memories, note)):
        cells[cell, 0] += 1
        for part in range(2):
            change = targets[part] - cells[cell, part + 1]
            cells[cell, part + 1] += change / min(cells[cell, 0], memories[k, 1])
    for part in range(2):
        weight = min(1.0, (1 + part) * spread / targets[1]) / spread**2  # Huber's, for outliers.
        for a in range(n):
            fitted = 0.0
            for b in range(n + 1):
                product = weight * note[part, a] * (note[part, b] if b < n else targets[part])
                sums[part, a, b] += product - sums[part, a, b] / _HORIZON
                fitted += sums[part, a, b] * weights[part, b] if b < n and b != a else 0.0
            if sums[part, a, a] > 0:
                ridge = _PRIOR * sums[part, a, a] / rows
                best = (sums[part, a, n] - fitted + ridge * (a == 0)) / (sums[part, a, a] + ridge)
                weights[part, a] = max(best, 0.0) if part else best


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
    """See `Tracker.follow`. ``rows`` holds the predictions and the scores."""
    known = 0
    for row in range(first, len(codes) + 1):
        while delay and known <= row - delay:
            at, (h, score) = codes[known], rows[:, known]
            _learn(memories, cells[at], sums[at], weights[at], state[at], h, score, notes[known])
            known += 1
        if row < len(codes):
            at = codes[row]
            _ask(memories, cells[at], sums[at], weights[at], state[at], rows[0, row], notes[row])
            if delay:
                state[at, ASKED] += 1
