"""Coverage guarantees for any MLflow model.

The public names are listed once, in ``__init__.pyi``, and imported on first use. So
``import mlflow_conformal`` loads neither MLflow nor Matplotlib.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
