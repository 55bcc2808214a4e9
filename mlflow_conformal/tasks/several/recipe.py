"""What a regressor's arguments mean when ``y`` has several columns."""

from dataclasses import replace

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.predictors.calibrator import Recipe
from mlflow_conformal.ranking.split import Bounds
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.difficulty import VarianceDifficulty
from mlflow_conformal.signals.mondrian import sources_of
from mlflow_conformal.tasks.several.scorer import JointScorer, OutputScales


def for_several_targets(recipe: Recipe, nonconformity: object, bounds: Bounds) -> Recipe:
    """The recipe of one target, with a scale for each output and the joint score."""
    if nonconformity != "absolute" or recipe.cv is not None:
        option = "cv" if recipe.cv is not None else f"nonconformity={nonconformity!r}"
        raise ConformalError(
            f"Several targets cannot be combined with {option}. Leave it out, or calibrate a "
            "predictor for each target."
        )

    def signals() -> dict[str, Signal]:
        found = recipe.signals()
        for source in (source for one in found.values() for source in sources_of(one)):
            if isinstance(source, VarianceDifficulty):
                source.several_ = True
        return found | {"band": OutputScales()}

    return replace(recipe, scorer=JointScorer(bounds), signals=signals)
