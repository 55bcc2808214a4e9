"""Order stock from the predictive distribution, and compare the cost with ordering the forecast.

A unit that is missing loses its margin, and one that is left over loses its cost. The best order is
then a quantile of demand that differs by product. Whole cases need a decision by expected utility
(Vovk and Bendtsen 2018). The sales are simulated.
"""

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

import mlflow_conformal as mc

rng, n = np.random.default_rng(0), 8000
days = pd.DataFrame(
    {
        "usual_sales": rng.lognormal(2.5, 0.8, n),
        "weekday": rng.integers(7, size=n),
        "promotion": rng.random(n) < 0.2,
        "margin": rng.choice([0.5, 3.0, 9.0], n),
    }
)
expected = days["usual_sales"] * (1 + 0.5 * (days["weekday"] >= 5)) * (1 + days["promotion"])
demand = rng.poisson(expected * rng.lognormal(0, 0.15 + 0.35 * days["promotion"]))
train, calibration, (X, y) = (
    (days[rows], demand[rows]) for rows in (slice(4000), slice(4000, 6000), slice(6000, None))
)

forest = RandomForestRegressor(100, min_samples_leaf=5, random_state=0).fit(*train)
predictor = mc.auto_calibrate(forest, *calibration, train, bounds=(0, None))
distribution, margin = predictor.predict_distribution(X), X["margin"].to_numpy()


def utility(demand: np.ndarray, order: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Minus the margin that is lost and the cost of what is left, at 1 a unit."""
    return -margin * np.maximum(demand - order, 0) - np.maximum(order - demand, 0)


orders = {
    "the forecast": forest.predict(X).round(),
    "a quantile for each row": distribution.quantile(margin / (margin + 1)).round(),
    "the forecast, in cases of 6": 6 * np.ceil(forest.predict(X) / 6),
    "the best number of cases": distribution.decide(range(0, 600, 6), utility, margin),
}
results = pd.DataFrame(
    {
        name: {"cost": -utility(y, order, margin).mean(), "sold_out": (y > order).mean()}
        for name, order in orders.items()
    }
).T
print(results.round(2))
foreseen = -distribution.expectation(utility, orders["the best number of cases"], margin).mean()
print(f"\nThe distribution expected the best number of cases to cost {foreseen:.2f}.")
