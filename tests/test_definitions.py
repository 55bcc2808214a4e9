"""The fast code against the definitions, written out slowly, on random tables with many ties."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import identity, probabilities

import mlflow_conformal as mc
from mlflow_conformal.tasks.classification.scores import as_class_score

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")

ROWS = st.tuples(
    st.integers(-4, 4),
    st.sampled_from([0.5, 1, 3]),
    st.sampled_from("abc"),
    st.integers(1, 4),
    st.integers(-8, 8),
)
TABLES = st.lists(ROWS, min_size=1, max_size=19).map(
    lambda rows: pd.DataFrame(rows, columns=["h", "sigma", "g", "w", "y"])
)
LEVELS = st.sampled_from(["0.5", "0.6", "0.75", "0.8", "0.9"])
FLAG = st.booleans()


def calibrated(table, mondrian, weighted, **options):
    return mc.ConformalRegressor(
        mc.Column("h"),
        difficulty=mc.Column("sigma"),
        mondrian=mc.Groups("g") if mondrian else None,
        weights=mc.Column("w") if weighted else None,
        **options,
    ).calibrate(table, "y")


def peers(table, row, mondrian, weighted):
    """The signed scores and weights of a test row's category, and its own weight."""
    same = table[table["g"] == row.g] if mondrian else table
    scores = ((same["y"] - same["h"]) / same["sigma"]).to_numpy()
    return (
        scores,
        same["w"].to_numpy() if weighted else np.ones(len(same), int),
        row.w if weighted else 1,
    )


@given(TABLES, TABLES, LEVELS, FLAG, FLAG, FLAG)
def test_p_values_and_intervals(table, test, level, mondrian, weighted, signed):
    predictor = calibrated(
        table, mondrian, weighted, nonconformity="signed" if signed else "absolute"
    )
    p, intervals = (
        predictor.predict_p(test, test["y"]),
        predictor.predict_interval(test, float(level)),
    )
    for row, found, (lower, upper) in zip(test.itertuples(), p, intervals, strict=True):
        scores, weights, own = peers(table, row, mondrian, weighted)
        z, total = (row.y - row.h) / row.sigma, int(weights.sum() + own)
        if signed:
            mass = min(
                total, 2 * (min(weights[scores <= z].sum(), weights[scores >= z].sum()) + own)
            )
        else:
            mass = weights[abs(scores) >= abs(z)].sum() + own
        assert found == pytest.approx(mass / total)
        exact = not weighted or table["w"].max() != 3  # Thirds are rounded.
        if exact or Fraction(int(mass), total) != 1 - Fraction(level):
            assert (lower <= row.y <= upper) == (Fraction(int(mass), total) > 1 - Fraction(level))


@given(TABLES, TABLES, FLAG, FLAG, st.sampled_from([None, (-8, None), (None, 8), (-8, 8)]))
def test_distributions(table, test, mondrian, weighted, bounds):
    distribution = calibrated(table, mondrian, weighted, bounds=bounds).predict_distribution(test)
    y = 1.5 * test["y"].to_numpy()
    cdf, crps, means = distribution.cdf(y, 0.25), distribution.crps(y), distribution.mean()
    for i, row in enumerate(test.itertuples()):
        scores, weights, own = peers(table, row, mondrian, weighted)
        z = (y[i] - row.h) / row.sigma
        mass = weights[scores < z].sum() + 0.25 * (weights[scores == z].sum() + own)
        assert cdf[i] == pytest.approx(mass / (weights.sum() + own))
        if len(scores) == 0:
            assert np.isnan([crps[i], means[i]]).all()
            continue
        points, shares = (
            np.clip(row.h + scores * row.sigma, *(bounds or (-np.inf, None))),
            weights / weights.sum(),
        )
        spread = shares @ abs(points[:, None] - points) @ shares
        assert crps[i] == pytest.approx(shares @ abs(points - y[i]) - spread / 2, abs=1e-10)
        assert means[i] == pytest.approx(shares @ points, abs=1e-10)
        assert distribution.values(i) == pytest.approx(np.sort(points))


def slow_score(name, p, label, u=1.0):
    order = sorted(range(len(p)), key=lambda k: -p[k])
    rank = order.index(label) + 1
    mass = sum(p[k] for k in order[: rank - 1]) + u * p[label]
    return {
        "hinge": 1 - p[label],
        "margin": max(np.delete(p, label)) - p[label],
        "aps": mass,
        "raps": mass + 0.01 * (rank - 1),
        "saps": u * max(p) if rank == 1 else max(p) + (rank - 2 + u) * 0.2,
        "top_k": rank,
    }[name]


SCORES = st.sampled_from(["hinge", "margin", "aps", "raps", "saps", "top_k"])


@given(SCORES, st.integers(0, 10**6), st.integers(1, 30), LEVELS, FLAG)
def test_class_scores_p_values_and_sets(name, seed, q, level, by_class):
    rng = np.random.default_rng(seed)
    P, y = rng.multinomial(8, [0.5, 0.3, 0.2], q + 6) / 8, rng.integers(3, size=q)
    score, u = as_class_score(name), rng.random(len(P))
    expected = [
        [slow_score(name, p, k, draw if score.randomised else 1) for k in range(3)]
        for p, draw in zip(P, u, strict=True)
    ]
    assert score(P, u) == pytest.approx(np.array(expected))
    classifier = mc.ConformalClassifier(
        identity, name, mc.ByClass() if by_class else None, classes=[0, 1, 2]
    )
    classifier.calibrate(P[:q], y)
    own, p, sets = (
        score(P[:q])[np.arange(q), y],
        classifier.predict_p(P[q:]),
        classifier.predict_set(P[q:], float(level)),
    )
    for (i, k), s in np.ndenumerate(score(P[q:])):
        others = own[y == k] if by_class else own
        exact = Fraction(int((others >= s).sum()) + 1, len(others) + 1)
        assert p[i, k] == pytest.approx(float(exact))
        assert sets[i, k] == (exact > 1 - Fraction(level))
    smoothed = classifier.predict_p(P[q:], True, seed) > float(1 - Fraction(level))
    assert np.array_equal(classifier.predict_set(P[q:], float(level), True, seed), smoothed)


@pytest.mark.parametrize("mondrian", [None, mc.ByClass(), mc.Bins("prediction", 3)])
def test_large_batches_give_the_answers_of_single_rows(mondrian):
    P, y = probabilities(5000, 0, classes=130)
    classifier = mc.ConformalClassifier(identity, "aps", mondrian, range(130)).calibrate(
        P[:2500], y[:2500]
    )
    p, rows = classifier.predict_p(P[2500:]), [0, 1922, 1923, 2499]
    assert np.array_equal(p[rows], [classifier.predict_p(P[2500 + i][None])[0] for i in rows])


def test_equal_weights_give_the_unweighted_ranks():
    for q in range(1, 60):
        table = pd.DataFrame({"h": 0.0, "sigma": 1.0, "g": "a", "w": 0.1, "y": np.arange(q)})
        for name in ("absolute", "signed"):
            a, b = (
                calibrated(table, False, w, nonconformity=name).predict_interval(table[:1])
                for w in (True, False)
            )
            assert np.array_equal(a, b)


def test_rounding_never_drops_a_tied_target():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"h": rng.choice([0.1, 0.7, 1.3], 3000), "sigma": rng.choice([0.3, 0.7], 3000)}
    )
    y = rng.integers(0, 3, 3000)
    predictor = mc.ConformalRegressor(mc.Column("h"), difficulty=mc.Column("sigma")).calibrate(X, y)
    for level in (0.5, 0.6, 0.7, 0.8, 0.9):
        lower, upper = predictor.predict_interval(X, level).T
        assert ((lower <= y) & (y <= upper))[predictor.predict_p(X, y) > 1 - level + 1e-9].all()


def test_smoothing_shares_one_draw_a_row_and_leaves_the_global_generator_alone():
    P = np.full((500, 2), 0.5)
    classifier = mc.ConformalClassifier(identity).calibrate(P, np.arange(500) % 2)
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    p = classifier.predict_p(P, smoothing=True)
    assert np.array_equal(p[:, 0], p[:, 1])
    assert len(np.unique(p)) == 500
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002
    assert np.array_equal(*(classifier.predict_p(P, True, random_state=3) for _ in range(2)))
