"""The numbers of a report: overall metrics, and the table by group."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.evaluation import diagnostics
from mlflow_conformal.evaluation.outcomes import Outcomes, suffix
from mlflow_conformal.evaluation.validity import CoverageLaw, Mix, lower_bound, uniformity

ALL = "all"


def _averaged(outcomes: Outcomes, level: Fraction) -> dict[str, Array]:
    """The per-row values whose means are metrics at a level."""
    size, end = outcomes.at("size", level), suffix(level)
    values = {"coverage": outcomes.at("covered", level)}
    if outcomes.predictor.task == "regression":
        values |= {"mean_width": size, "interval_score": outcomes.at("cost", level)}
    else:
        values |= {"mean_set_size": size, "singleton_rate": size == 1, "empty_rate": size == 0}
    values["unbounded_rate"] = outcomes.at("unbounded", level)
    return {f"{name}_{end}": column for name, column in values.items()}


def _distributional(outcomes: Outcomes) -> dict[str, Array]:
    names = ("crps", "mse", "mse_calibrated")
    return {name: outcomes.columns[name] for name in names if name in outcomes.columns}


def group_means(values: Array, groups: Categories) -> Array:
    """The mean in each group that has rows."""
    sizes = groups.sizes()
    return np.asarray(np.bincount(groups.codes, values, len(sizes))[sizes > 0] / sizes[sizes > 0])


def overall(outcomes: Outcomes) -> dict[str, float]:
    """The metrics of all rows. An average over unbounded rows is infinite, or NaN if undefined."""
    metrics: dict[str, float] = {}
    groupings = outcomes.groupings.values()

    def add_means(columns: dict[str, Array]) -> None:
        for name, values in columns.items():
            metrics[name] = float(values.mean())
            if not np.isfinite(metrics[name]) and (finite := np.isfinite(values)).any():
                metrics[f"bounded_{name}"] = float(values[finite].mean())

    for level in outcomes.levels:
        add_means(_averaged(outcomes, level))
        covered, size, end = (
            outcomes.at("covered", level),
            outcomes.at("size", level),
            suffix(level),
        )
        if outcomes.predictor.task == "regression":
            metrics[f"median_width_{end}"] = float(np.median(size))
        coverages = np.concatenate(
            [group_means(covered, g) for g in groupings] or [covered.mean(keepdims=True)]
        )
        if "entity" in outcomes.columns:
            entities = Categories.of(outcomes.columns["entity"])
            metrics[f"entity_coverage_{end}"] = float(group_means(covered, entities).mean())
        if "time" in outcomes.columns:
            latest = np.argsort(outcomes.columns["time"], kind="stable")[len(covered) * 3 // 4 :]
            metrics[f"latest_coverage_{end}"] = float(covered[latest].mean())
        metrics[f"worst_group_coverage_{end}"] = float(coverages.min())
        metrics[f"coverage_gap_{end}"] = float(np.abs(coverages - float(level)).mean())
        metrics[f"size_stratified_coverage_{end}"] = diagnostics.size_stratified_coverage(
            covered, size
        )
    add_means(_distributional(outcomes))
    ledger, columns = outcomes.predictor.ledger, outcomes.columns
    sizes = ledger.effective_sizes()
    metrics["ks_statistic"], metrics["ks_pvalue"] = uniformity(
        columns["uniform"], columns["code"], sizes
    )
    if "weight" in ledger.rows:
        metrics["effective_sample_size"] = float(sizes.sum())
    return metrics


def everyone(outcomes: Outcomes) -> Categories:
    """The grouping with one group."""
    return Categories(np.zeros(len(outcomes), np.intp), [ALL])


def mix_of(outcomes: Outcomes, groups: Categories) -> Mix:
    """How each group's rows fall into the predictor's categories."""
    return Mix.of(groups, outcomes.columns["code"], len(outcomes.predictor.ledger.sizes))


def by_group(outcomes: Outcomes) -> pd.DataFrame:
    """One row for each Mondrian category, class and requested group, after one for all rows."""
    tables = []
    for grouping, groups in ({ALL: everyone(outcomes)} | outcomes.groupings).items():
        sizes, mix = groups.sizes(), mix_of(outcomes, groups)
        present = sizes > 0
        table: dict[str, Any] = {
            "grouping": grouping,
            "group": np.array(groups.names, object)[present],
            "rows": sizes[present],
        }
        for level in outcomes.levels:
            table |= {
                name: group_means(v, groups) for name, v in _averaged(outcomes, level).items()
            }
            covered = np.bincount(groups.codes[outcomes.at("covered", level)], minlength=len(sizes))
            table[f"coverage_low_{suffix(level)}"] = lower_bound(covered, sizes)[present]
            p_values = CoverageLaw(outcomes.predictor, level, mix).p_values(covered)
            table[f"coverage_pvalue_{suffix(level)}"] = p_values[present]
        table |= {name: group_means(v, groups) for name, v in _distributional(outcomes).items()}
        tables.append(pd.DataFrame(table))
    return pd.concat(tables, ignore_index=True)
