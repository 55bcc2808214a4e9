"""Coverage guarantees for any MLflow model.

The public names are listed once, in ``__init__.pyi``, and imported on first use. So
``import mlflow_conformal`` loads neither MLflow nor Matplotlib.

Examples
--------
The examples of other docstrings start from these names.

>>> import numpy as np
>>> import mlflow_conformal as mc
>>> rng = np.random.default_rng(0)
>>> h = rng.uniform(10, 20, 2000)
>>> y = h + rng.normal(size=2000)
>>> X_cal, y_cal, X_test, y_test = {"h": h[:1000]}, y[:1000], {"h": h[1000:]}, y[1000:]
>>> predictor = mc.ConformalRegressor(mc.Column("h")).calibrate(X_cal, y_cal)
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
