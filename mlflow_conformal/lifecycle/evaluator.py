"""The plugin behind ``mlflow.models.evaluate(…, model_type="conformal")``.

MLflow imports it for every evaluation, so it imports the rest of the package only when used.
"""

from pathlib import PurePosixPath
from typing import Any

from mlflow.models.evaluation import EvaluationResult, ModelEvaluator
from mlflow.models.evaluation.artifacts import ImageEvaluationArtifact, JsonEvaluationArtifact

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.flavor import FLAVOR_NAME


class ConformalEvaluator(ModelEvaluator):
    """Our report. ``evaluator_config`` takes ``confidence``, ``groups`` and ``smoothing``."""

    @classmethod
    def can_evaluate(cls, *, model_type: Any, evaluator_config: Any = None, **_: object) -> bool:
        return bool(model_type == FLAVOR_NAME)

    def evaluate(
        self,
        *,
        dataset: Any,
        run_id: str,
        evaluator_config: Any,
        model: Estimator = None,
        **more: Any,
    ) -> EvaluationResult:
        from mlflow_conformal.evaluation.report import evaluate
        from mlflow_conformal.lifecycle.runs import RunLog
        from mlflow_conformal.lifecycle.tracking import group_metrics, write_artifacts

        if FLAVOR_NAME not in getattr(getattr(model, "metadata", None), "flavors", ()):
            raise ConformalError(
                "model_type='conformal' needs a model that mlflow_conformal saved."
            )
        if dataset.labels_data is None:
            raise ConformalError("model_type='conformal' needs targets.")
        if more.get("extra_metrics") or more.get("custom_artifacts"):
            raise ConformalError(
                "model_type='conformal' takes no extra_metrics or custom_artifacts."
            )
        defaults = {
            param.name: param.default for param in model.metadata.get_params_schema().params
        }
        # Format 1 has the level in its signature, and no model_config.
        options = {"confidence": (model.model_config or defaults)["confidence"]}
        options |= {
            k: v
            for k, v in (evaluator_config or {}).items()
            if k in ("confidence", "groups", "smoothing")
        }
        report = evaluate(
            model.get_raw_model(), dataset.features_data, dataset.labels_data, **options
        )
        log = RunLog(run_id, more.get("model_id") or model.model_id)
        # MLflow logs the result's metrics itself, but only if it knew the model's id.
        own = {} if more.get("model_id") else report.finite_metrics
        log.metrics(own | group_metrics(report), dataset)
        root = log.client.get_run(run_id).info.artifact_uri
        artifacts = {
            (f"{path.stem}_table" if path.suffix == ".json" else path.stem): (
                JsonEvaluationArtifact if path.suffix == ".json" else ImageEvaluationArtifact
            )(f"{root}/{path}")
            for path in map(PurePosixPath, write_artifacts(log, report, plots=True))
        }
        return EvaluationResult(report.finite_metrics, artifacts)
