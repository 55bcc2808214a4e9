"""Figures. Only this module imports Matplotlib, and only when something is drawn."""

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlflow_conformal.core.errors import ConformalError, suggestion
from mlflow_conformal.core.table import take
from mlflow_conformal.evaluation.display import figure, printable
from mlflow_conformal.evaluation.metrics import ALL, everyone, mix_of
from mlflow_conformal.evaluation.outcomes import suffix
from mlflow_conformal.evaluation.validity import SIGNIFICANCE, CoverageLaw, lower_bound, upper_bound
from mlflow_conformal.predictors.regressor import ConformalRegressor

if TYPE_CHECKING:
    from mlflow_conformal.evaluation.report import Report

_BLUE, _RED, _GREY = "#1f6fb2", "#c8402f", "#8a8f98"
_MOST_GROUPS = 24


def blank() -> Axes:
    """Axes that pyplot does not know of, so that logging opens no window and leaks nothing."""
    return Figure(figsize=(6.4, 4.4), layout="constrained").add_subplot()


def _axes(ax: Axes | None, title: str, x: str, y: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.4, 4.4), layout="constrained").add_subplot()
    ax.set(title=title, xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _percent(share: float, _: object) -> str:
    return f"{round(100 * share, 6) + 0:g}%"


def _text(label: object) -> str:
    """A user's label, short and never read as a formula."""
    text = printable(label)
    return (text if len(text) <= 36 else text[:35] + "…").replace("$", r"\$")


def coverage(report: "Report", ax: Axes | None) -> Axes:
    """Observed against nominal coverage, with the band of a valid predictor."""
    ax = _axes(ax, "Coverage at every level", "Nominal coverage", "Observed minus nominal coverage")
    outcomes, levels = report.outcomes, [Fraction(k, 100) for k in range(50, 100)]
    nominal, p = np.array(levels, np.float64), np.sort(outcomes.columns["p"])
    observed = 1 - np.searchsorted(p, [float(1 - level) for level in levels], "right") / len(p)
    mix = mix_of(outcomes, everyone(outcomes))
    low, high = np.hstack([CoverageLaw(report.predictor, level, mix).band() for level in levels])
    ax.fill_between(
        nominal,
        low - nominal,
        high - nominal,
        color=_GREY,
        alpha=0.25,
        lw=0,
        label="95% band if valid",
    )
    ax.axhline(0, color=_GREY, lw=1)
    ax.plot(nominal, observed - nominal, color=_BLUE, label=f"Observed on {len(p):,} rows")
    ax.xaxis.set_major_formatter(_percent)
    ax.yaxis.set_major_formatter(_percent)
    ax.legend(frameon=False)
    return ax


def groups(report: "Report", ax: Axes | None) -> Axes:
    """Coverage by group, with counts and 90% intervals; of many groups, the least likely."""
    level = report.outcomes.levels[0]
    table, end = report.groups, suffix(level)
    title = "Coverage by group" + (
        f" ({_MOST_GROUPS} worst of {len(table):,})" if len(table) > _MOST_GROUPS else ""
    )
    table = table.nsmallest(_MOST_GROUPS, f"coverage_pvalue_{end}").sort_index()
    ax = _axes(ax, title, "Coverage, with its 90% interval", "")
    rates, rows, places = table[f"coverage_{end}"], table["rows"], -np.arange(len(table))
    colours = np.where(
        table[f"coverage_pvalue_{end}"] < SIGNIFICANCE / len(report.groups), _RED, _BLUE
    )
    ax.hlines(
        places, lower_bound(rates * rows, rows), upper_bound(rates * rows, rows), colours.tolist()
    )
    ax.scatter(rates, places, c=colours, zorder=3, s=20)
    ax.axvline(float(level), color=_GREY, ls="--", lw=1)
    names = [
        ALL if g == ALL else f"{g}: {n}"
        for g, n in zip(table["grouping"], table["group"], strict=True)
    ]
    ax.set_yticks(
        places,
        [f"{_text(name)} (n = {n:,})" for name, n in zip(names, rows, strict=True)],
        fontsize=8,
    )
    ax.set_ylim(-len(table), 1)
    ax.xaxis.set_major_formatter(_percent)
    return ax


def p_values(report: "Report", ax: Axes | None) -> Axes:
    """The histogram of the true labels' smoothed p-values, which is flat under validity."""
    distance, p = report.metrics["ks_statistic"], report.metrics["ks_pvalue"]
    title = f"P-values of the true labels (KS {distance:.3f}, p = {p:.2g})"
    ax = _axes(ax, title, "Smoothed p-value", "Density")
    ax.hist(
        report.outcomes.columns["uniform"], 20, range=(0, 1), density=True, color=_BLUE, rwidth=0.92
    )
    ax.axhline(1, color=_GREY, ls="--", lw=1)
    return ax


def sizes(report: "Report", ax: Axes | None) -> Axes:
    """The spread of interval widths or set sizes."""
    level, regression = report.outcomes.levels[0], report.predictor.task == "regression"
    values, what = report.outcomes.at("size", level), "Interval width" if regression else "Set size"
    finite = values[np.isfinite(values)]
    note = (
        f" ({len(values) - len(finite):,} unbounded not shown)" if len(finite) < len(values) else ""
    )
    ax = _axes(ax, f"{what} at {suffix(level)}%{note}", what, "Rows")
    if not regression:
        ax.bar(*np.unique(finite, return_counts=True), color=_BLUE)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif len(finite):
        ax.hist(finite, 40, range=(0, 1.04 * finite.max() or 1), color=_BLUE, rwidth=0.92)
    return ax


def distributions(report: "Report", ax: Axes | None) -> Axes:
    """The predictive distributions of a few rows, from low to high predictions."""
    if not isinstance(report.predictor, ConformalRegressor) or report.examples is None:
        raise ConformalError("Only the report of a regressor has distributions to draw.")
    ax = _axes(
        ax, "Example predictive distributions", "Target", "Probability of at most the target"
    )
    predictions = report.predictor.predict(report.examples)
    places = np.unique((np.array([0.1, 0.4, 0.7, 0.95]) * len(predictions)).astype(int))
    rows = np.argsort(predictions)[places]
    distribution = report.predictor.predict_distribution(take(report.examples, rows))
    levels = np.arange(1, 200) / 200
    curves = np.array([distribution.quantile(level) for level in levels])
    for prediction, curve in zip(predictions[rows], curves.T, strict=True):
        if np.isfinite(curve).any():
            ax.step(curve, levels, where="post", label=figure(prediction))
    if ax.lines:
        ax.legend(title="Prediction", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


REPORT_PLOTS: dict[str, Callable[["Report", Axes | None], Axes]] = {
    plot.__name__: plot for plot in (coverage, groups, p_values, sizes, distributions)
}


def draw(kind: str, report: "Report", ax: Axes | None) -> Axes:
    """One of a report's plots, by name."""
    if kind not in REPORT_PLOTS:
        raise ConformalError(f"There is no plot {kind!r}. {suggestion(kind, REPORT_PLOTS)}")
    return REPORT_PLOTS[kind](report, ax)


def tradeoff(table: pd.DataFrame, cost: str, level: Fraction, ax: Axes | None) -> Axes:
    """Each predictor's efficiency against its worst group's coverage."""
    measure = cost.rpartition("_")[0].replace("_", " ").capitalize()
    ax = _axes(
        ax,
        "Efficiency against coverage",
        f"{measure} (smaller is better)",
        "Worst group's coverage",
    )
    ax.axhline(float(level), color=_GREY, ls="--", lw=1)
    columns = (
        table[name] for name in ("name", cost, f"worst_group_coverage_{suffix(level)}", "refuted")
    )
    for name, x, y, refuted in zip(*columns, strict=True):
        note = ", refuted" if refuted else "" if np.isfinite(x) else ", unbounded"
        ax.plot(x, y, "x" if refuted else "o", ms=8, label=f" {_text(name)}{note}")
    ax.yaxis.set_major_formatter(_percent)
    ax.margins(0.15)
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def timeline(history: pd.DataFrame, level: Fraction, ax: Axes | None) -> Axes:
    """The coverage of each checked batch, against the rows seen so far."""
    ax = _axes(
        ax, "Coverage over time", "Rows checked", "Coverage of the batch, with its 90% interval"
    )
    rows: Any = history["rows"]
    covered, colours = history["coverage"] * rows, np.where(history["alarm"], _RED, _BLUE).tolist()
    ax.axhline(float(level), color=_GREY, ls="--", lw=1)
    ax.vlines(
        rows.cumsum(), lower_bound(covered, rows), upper_bound(covered, rows), colours, alpha=0.5
    )
    for alarm, part in history.groupby("alarm"):
        label, colour = ("Alarm", _RED) if alarm else ("No alarm", _BLUE)
        ax.plot(rows.cumsum()[part.index], part["coverage"], "o", color=colour, ms=5, label=label)
    ax.set_xlim(left=0)
    ax.yaxis.set_major_formatter(_percent)
    ax.legend(frameon=False)
    return ax
