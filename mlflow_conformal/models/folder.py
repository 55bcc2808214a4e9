"""A private copy of an MLflow model. MLflow is imported only when one is used."""

from collections.abc import Hashable
from typing import Any, Self

import pandas as pd

from mlflow_conformal.core.errors import as_conformal_error
from mlflow_conformal.core.types import Estimator, TableLike
from mlflow_conformal.models.names import feature_names, matching
from mlflow_conformal.shipping.code import Code, take_off_path
from mlflow_conformal.shipping.files import Content, Files, content_of

# Flavours whose pyfunc only calls the native object, which also has classes and probabilities.
_NATIVE = ("mlflow.sklearn", "mlflow.lightgbm", "mlflow.xgboost", "mlflow.catboost")
# Flavours whose pyfunc drops or garbles what is needed of the native object's output.
_RAW = ("mlflow.pytorch", "mlflow.transformers", "mlflow.onnx", "mlflow.spark", "mlflow.prophet")
# MLflow reads these in a path as it would in a URI.
_URI_MARKS = frozenset("#%?")


class ModelFolder:
    """A private copy of an MLflow model, so that a moved alias cannot change it.

    ``outer`` is the code of the conformal model that it was saved in, which it may import from.
    """

    def __init__(self, files: Files, outer: Code | None = None) -> None:
        import mlflow

        if _URI_MARKS.intersection(str(files.path)):
            files = Files.holding(content_of(*files.path.iterdir()))
        self.path, self.outer, self._files = files.path, outer, files
        self.metadata = mlflow.models.Model.load(str(self.path))
        flavors = self.metadata.flavors
        # A module that was exported with several inputs has no pyfunc flavour.
        bare = "pytorch" in flavors and "python_function" not in flavors
        flavor = flavors.get("pytorch" if bare else "python_function", {})
        self.loader = "mlflow.pytorch" if bare else flavor.get("loader_module")
        code = Code(Files(self.path / (flavor.get("code") or "code"), files))
        # A model that was logged as a script has the ordinary __import__, so it runs within this.
        self.running = code.running
        try:
            with code.loading():
                self.pyfunc: Any = None if bare else mlflow.pyfunc.load_model(str(self.path))
                self._module = mlflow.pytorch.load_model(str(self.path)) if bare else None
        finally:
            take_off_path(code.files.path)

    @classmethod
    def fetch(cls, uri: str) -> Self:
        """Copy and load the model at ``uri``."""
        with (
            as_conformal_error(f"Loading the model {uri!r}"),
            Files.fetch(uri).unless_failing() as files,
        ):
            return cls(files)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the files, since the folder does not outlive this process."""
        outer = content_of(*self.outer.paths) if self.outer else {}
        return _unpickled, (content_of(*self.path.iterdir()), outer)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Nothing changes it.

    def native(self) -> Estimator:
        """The estimator or booster inside, if the pyfunc only calls that."""
        return self.pyfunc.get_raw_model() if self.loader in _NATIVE else None

    def raw(self) -> Estimator:
        """The module, pipeline, session or forecaster inside, if its flavour has one."""
        if self.pyfunc is None:
            return self._module
        return self.pyfunc.get_raw_model() if self.loader in _RAW else None

    def options(self) -> dict[str, Any]:
        """What the pyfunc would pass to that: a pipeline's configuration, and default params."""
        config = self.pyfunc.model_config if self.loader == "mlflow.transformers" else None
        params = self.metadata.get_params_schema() or ()
        return (config or {}) | {one.name: one.default for one in params}

    def identity(self) -> Hashable:
        """Equal for copies of one model."""
        return self.metadata.model_uuid or id(self)

    def columns(self, data: TableLike) -> list[Any] | None:
        """The columns of a frame that the signature names, or else the model, in their order."""
        inputs, own = self.inputs(), feature_names(self.native())
        if not isinstance(data, pd.DataFrame):
            return None
        if inputs and inputs.has_input_names() and not inputs.is_tensor_spec():
            absent = set(inputs.optional_input_names()) - set(data.columns)
            return [name for name in inputs.input_names() if name not in absent]
        return None if own is None else matching(own, data.columns.tolist())

    def inputs(self) -> Any:
        """The signature's inputs, if any."""
        return self.metadata.get_input_schema()


def _unpickled(content: Content, outer_content: Content) -> ModelFolder:
    if not outer_content:
        return ModelFolder(Files.holding(content))
    outer = Code(Files.holding(outer_content))
    with outer.loading():
        return ModelFolder(Files.holding(content), outer)
