"""The numbers of a report: overall metrics, and the table by group."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Claim, Metric
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.diagnostics import size_stratified_coverage
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.evaluation.units import Units
from mlflow_conformal.evaluation.validity import ALL, ClaimTest, everyone, lower_bound, upper_bound


def key_of(metric: Metric, end: str) -> str:
    """Its key in a report, which has the level's ``end`` if it depends on that."""
    return f"{metric.name}_{end}" if metric.at_level else metric.name


def _group_means(values: Array, groups: Categories) -> Array:
    """The mean in each group that has rows."""
    sizes = groups.sizes()
    return np.asarray(np.bincount(groups.codes, values, len(sizes))[sizes > 0] / sizes[sizes > 0])


def _means_of(metric: Metric, groups: Categories) -> Array:
    """The same for a metric; NaN in groups that have none of the rows that it is about."""
    if metric.where is None:
        return _group_means(metric.values, groups)
    shares = _group_means(metric.where, groups)
    sums = _group_means(np.where(metric.where, metric.values, 0), groups)
    return np.asarray(sums / np.where(shares, shares, np.nan))


def overall(evaluation: Evaluation) -> dict[str, float]:
    """The metrics of all rows. An average over unbounded rows is infinite, or NaN if undefined."""
    metrics: dict[str, float] = {}
    for level, outcomes in evaluation.by_level.items():
        end = suffix(level)
        metrics |= {f"{claim.name}_{end}": claim.rate for claim in outcomes.claims}
        for metric in outcomes.averaged:
            key = key_of(metric, end)
            values = metric.values if metric.where is None else metric.values[metric.where]
            metrics[key] = float(values.mean()) if len(values) else np.nan
            if not np.isfinite(metrics[key]) and (finite := np.isfinite(values)).any():
                metrics[f"bounded_{key}"] = float(values[finite].mean())
            if metric.root:
                metrics[metric.root] = metrics[key] ** 0.5
            if metric.median:
                metrics[f"{metric.median}_{end}"] = float(np.median(values))
        for claim in outcomes.claims:
            parts = _in_parts(claim, evaluation, outcomes.size)
            metrics |= {f"{name}_{end}": float(value) for name, value in parts}
    if (p_values := evaluation.outcomes.p_values) is not None:
        found = ClaimTest(evaluation.claim).uniformity(p_values.uniform)
        metrics["ks_statistic"], metrics["ks_pvalue"] = found
    return metrics | evaluation.predictor.calibration_.metrics()


def _in_parts(
    claim: Claim, evaluation: Evaluation, size: Metric | None
) -> Iterator[tuple[str, float]]:
    """How the claim fares among entities, late rows, groups and sizes."""
    every = claim.kept, evaluation.origins, evaluation.groupings, size
    name, (right, origins, groupings, size) = claim.name, take_rows(every, claim.rows)
    if len(right) == 0:
        return
    if origins.entity is not None:
        yield f"entity_{name}", _group_means(right, Categories.of(origins.entity)).mean()
    if origins.time is not None:
        latest = np.argsort(origins.time, kind="stable")[len(right) * 3 // 4 :]
        yield f"latest_{name}", right[latest].mean()
    rates = np.hstack([_group_means(right, one) for one in groupings.values()] or [right.mean()])
    yield f"worst_group_{name}", rates.min()
    yield f"{name}_gap", np.abs(rates - float(1 - claim.bound)).mean()
    if size is not None:
        yield f"size_stratified_{name}", size_stratified_coverage(right, size.values)


def worst_first(
    claims: Iterable[tuple[Claim, str, Categories]],
    title: Callable[[str], str],
    units: Units | None = None,
    size: Metric | None = None,
) -> pd.DataFrame:
    """A table for people: each claim's rate in each group, and its 90% confidence interval."""
    lines = []
    for claim, grouping, groups in (one for one in claims if one[1] != ALL):
        test = ClaimTest(claim, groups, units)
        low = lower_bound(test.right, test.rows)
        high = upper_bound(test.right, test.rows)
        rates, more = test.rates, {}
        if size is not None:
            sums = np.bincount(groups.codes, size.values, len(groups.names))
            more[size.words] = sums / np.maximum(groups.sizes(), 1)
        for at in np.flatnonzero(test.counted).tolist():
            line = {
                "column": title(grouping),
                "group": groups.names[at],
                "rows": int(test.counted[at]),
                "of": claim.words,
                "rate": f"{rates[at]:.1%}",
                "likely range": f"{low[at]:.1%} to {high[at]:.1%}",
            }
            shortfall = rates[at] - float(1 - claim.bound)
            lines.append((shortfall, line | {name: means[at] for name, means in more.items()}))
    table = pd.DataFrame([line for _, line in sorted(lines, key=lambda pair: pair[0])])
    if len(table) and table["of"].nunique() == 1:
        return table.rename(columns={"rate": table["of"][0]}).drop(columns="of")
    return table


def by_group(evaluation: Evaluation) -> pd.DataFrame:
    """One row for each of the task's groups and each requested one, after one for all rows."""
    tables = []
    every = {ALL: everyone(len(evaluation))} | evaluation.groupings | evaluation.crosses
    for grouping, groups in every.items():
        present = groups.sizes() > 0
        table = {"group": np.array(groups.names, object)[present], "rows": groups.sizes()[present]}
        for level, outcomes in evaluation.by_level.items():
            end = suffix(level)
            for claim in outcomes.claims:
                test = ClaimTest(claim, groups)
                table[f"{claim.name}_{end}"] = test.rates[present]
                table[f"{claim.name}_low_{end}"] = lower_bound(test.right, test.rows)[present]
                table[f"{claim.name}_pvalue_{end}"] = test.p_values()[present]
            table |= {key_of(m, end): _means_of(m, groups) for m in outcomes.averaged}
        tables.append(pd.DataFrame({"grouping": grouping, **table}))
    return pd.concat(tables, ignore_index=True)
