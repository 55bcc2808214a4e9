"""Adapters for MLflow models of any flavour."""

from collections.abc import Hashable, Sequence

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import ColumnName, Estimator, TableLike
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.fast.path import Original
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.models.libraries import settings_lost
from mlflow_conformal.models.runners.adapters import LoggedRunnerModel, runner_for
from mlflow_conformal.models.signatures import as_declared, declared_integers


class PyfuncModel(Model, kind="mlflow_model"):
    """An MLflow model that is called through its pyfunc flavour."""

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        self.columns_ = self.folder.columns(data)

    def call(self, batch: Batch) -> TableLike:
        output = self.fast.answer(batch.table, None) if self.fast else None
        return self._ask(self.input(batch.table)) if output is None else output

    def _ask(self, data: TableLike) -> TableLike:
        data = as_declared(data, self.folder.inputs())
        with self.folder.running():
            return self.folder.pyfunc.predict(data)

    def _prepare(self) -> None:
        self.speed_up()

    def _original(self) -> Original | None:
        """A bare booster, unless the signature changes what reaches it."""
        booster, integers = self.native(), declared_integers(self.folder.inputs())
        if booster is None or integers is None or self.folder.options():
            return None
        return Original(self.columns_, self.input, [], booster, self._ask, integers)

    def native(self) -> Estimator:
        return self.folder.native()

    def describe(self) -> str:
        return f"MLflow model {self.uri}"

    def _origin(self) -> Hashable:
        return self.folder.identity()


class NativeModel(EstimatorModel, kind="mlflow_estimator"):
    """An MLflow model that holds an estimator, which is called directly."""

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    @property
    def estimator(self) -> Estimator:
        """The estimator inside."""
        return self.folder.native()

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        super().bind(data, spare)
        if self.names_ is None:  # It was fitted on an array, whose columns the signature may name.
            self.columns_ = self.folder.columns(data) or self.columns_

    def unfitted(self) -> Estimator:
        if self.folder.loader in ("mlflow.xgboost", "mlflow.catboost"):
            raise settings_lost(f"The model {self.uri}")
        return super().unfitted()

    _origin = PyfuncModel._origin


def mlflow_model(uri: str) -> Model:
    """The adapter for the MLflow model at ``uri``."""
    folder = ModelFolder.fetch(uri)
    if "conformal" in folder.metadata.flavors:
        raise ConformalError(f"{uri} is a conformal model already. Use recalibrate to renew it.")
    if runner_for(folder.raw()) is not None:
        return LoggedRunnerModel(folder, uri)
    return (NativeModel if hasattr(folder.native(), "get_params") else PyfuncModel)(folder, uri)
