"""Rows with known laws, and predictors on them that need no fitted model."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import softmax

import mlflow_conformal as mc

REGIONS = {"north": 1.0, "south": 2.0, "east": 4.0}


def forecasts(n, seed, noise=1.0):
    """Predictions ``h`` whose errors grow with ``sigma`` and depend on ``region``."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "h": rng.normal(50, 10, n),
            "sigma": rng.uniform(0.5, 2, n),
            "region": rng.choice(list(REGIONS), n),
        }
    )
    scale = X["sigma"] * X["region"].map(REGIONS) * noise
    return X, (X["h"] + scale * rng.normal(size=n)).to_numpy(float)


def gaussian(n, seed, noise=1.0):
    """Predictions ``h`` with normal errors."""
    rng = np.random.default_rng(seed)
    h = rng.normal(size=n)
    return pd.DataFrame({"h": h}), h + noise * rng.normal(size=n)


def plain(n=2000, seed=0, noise=1.0, **options):
    """The standard regressor on ``gaussian`` rows."""
    return mc.ConformalRegressor(mc.Column("h"), **options).calibrate(*gaussian(n, seed, noise))


def probabilities(n, seed, classes=4, sharpness=2.0):
    """True class probabilities, as the features, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    p = softmax(sharpness * rng.normal(size=(n, classes)), axis=1)
    return p, (p.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)


def identity(X):
    return X


def curved(n, seed, width=4):
    """Features, and a target whose noise grows with the first of them."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, width))
    return X, 10 + 5 * np.sin(3 * X[:, 1]) + 3 * X[:, 2] + (0.1 + 3 * X[:, 0] ** 2) * rng.normal(
        size=n
    )


def houses(n, seed):
    """A frame with text, categories, dates, truth values, nullable integers and gaps."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "area": rng.uniform(30, 200, n),
            "rooms": rng.integers(1, 7, n),
            "floors": pd.array(rng.choice([1, 2, 3, None], n), dtype="Int64"),
            "street": rng.choice(np.array(["oak", "elm", "ash", np.nan], object), n),
            "code": rng.choice(["007", "12", "A1"], n),
            "zone": pd.Categorical(rng.choice(["a", "b", "c"], n), ["c", "b", "a"]),
            "garden": rng.random(n) < 0.5,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
        }
    )
    value = X["area"] + 9 * X["rooms"] + 30 * X["garden"] + 40 * (X["code"] == "007")
    value += 25 * X["street"].isna() + 20 * (X["zone"] == "a")
    return X, (value + X["area"] / 10 * rng.normal(size=n)).to_numpy(float)


def patients(number, seed, visits=10):
    """Visits of patients, each of whom has a level of their own that their age gives away."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(number), visits)
    X = pd.DataFrame(
        {
            "patient": [f"P{seed}-{one}" for one in who],
            "age": rng.uniform(20, 80, number)[who],
            "weight": rng.normal(75, 10, number)[who],
            "dose": rng.uniform(size=len(who)),
        }
    )
    return X, 3 * X["dose"].to_numpy() + rng.normal(0, 2, number)[who] + rng.normal(
        0, 0.5, len(who)
    )


def autoregressive(n, seed, memory=0.9, noise=1.0):
    """Like ``gaussian``, but each error keeps a share of the one before."""
    rng = np.random.default_rng(seed)
    h, shocks = rng.normal(size=n), rng.normal(size=n + 500) * np.sqrt(1 - memory**2)
    return pd.DataFrame({"h": h}), h + noise * lfilter([1], [1, -memory], shocks)[500:]


def house_model(X, y):
    """A Pipeline that insists on the dtypes of ``houses``."""
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

    typed = FunctionTransformer(
        lambda f: np.column_stack(
            [
                f["sold"].dt.month,
                f["zone"].cat.codes,
                ~f["garden"],
                f["floors"].fillna(0).to_numpy(int),
            ]
        )
    )
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["street", "code"]),
        (typed, ["sold", "zone", "garden", "floors"]),
        ("passthrough", ["area", "rooms"]),
    )
    return make_pipeline(columns, RandomForestRegressor(40, random_state=0)).fit(X, y)


def rainfall(n, seed):
    """A forecast ``h``, and a skewed target that is 0 in half of the rows and never above 12."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"wet": rng.normal(size=n), "region": rng.choice(list(REGIONS), n)})
    latent = 1.5 * X["wet"] + rng.gumbel(-0.4, X["region"].map(REGIONS) ** 0.5)
    return X.assign(h=np.maximum(X["wet"], 0) + 0.5), np.clip(2 * latent.to_numpy(), 0, 12)
