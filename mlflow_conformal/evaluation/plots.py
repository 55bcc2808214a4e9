"""Figures. Only this module imports Matplotlib, and only when something is drawn."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.drawing import BLUE, GREY, RED, label_text, percent
from mlflow_conformal.core.errors import spelled_out
from mlflow_conformal.core.threads import spaced
from mlflow_conformal.evaluation.metrics import key_of
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.evaluation.validity import (
    ALL,
    SIGNIFICANCE,
    ClaimTest,
    everyone,
    lower_bound,
    upper_bound,
)

_MOST_GROUPS, _MOST_BARS = 24, 200


def blank() -> Axes:
    """Axes that pyplot does not know of, so that logging opens no window and leaks nothing."""
    return Figure(figsize=(6.4, 4.4), layout="constrained").add_subplot()


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure, in the package's style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.4, 4.4), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _coverage(evaluation: Evaluation, ax: Axes) -> None:
    """Observed against nominal coverage, with the band of a valid predictor."""
    assert evaluation.outcomes.p_values
    ax.set(title="Coverage at every level", xlabel="Nominal coverage")
    ax.set(ylabel="Observed minus nominal coverage")
    percents, p = np.arange(50, 100), np.sort(evaluation.outcomes.p_values.plain)
    nominal = percents / 100
    observed = 1 - np.searchsorted(p, (100 - percents) / 100, "right") / len(p)
    test = ClaimTest(evaluation.claim)
    ranks = np.minimum(test.basis.size, 1e12) + 1
    bands = np.hstack([test.band(expected=np.ceil(k * ranks / 100) / ranks) for k in percents])
    ax.fill_between(
        nominal, *bands - nominal, color=GREY, alpha=0.25, lw=0, label="95% band if valid"
    )
    ax.axhline(0, color=GREY, lw=1)
    ax.plot(nominal, observed - nominal, color=BLUE, label=f"Observed on {len(p):,} rows")
    ax.xaxis.set_major_formatter(percent)
    ax.yaxis.set_major_formatter(percent)
    ax.legend(frameon=False)


def _groups(evaluation: Evaluation, ax: Axes) -> None:
    """The main claim by group, with counts and 90% intervals; of many groups, the least likely."""
    claim, names, parts = evaluation.claim, [], []
    title = evaluation.predictor.calibration_.title
    for grouping, groups in ({ALL: everyone(len(evaluation))} | evaluation.groupings).items():
        test = ClaimTest(claim, groups)
        names += [ALL if grouping == ALL else f"{title(grouping)}: {name}" for name in groups.names]
        parts.append([test.right, test.rows, test.p_values()])
    right, rows, p = np.hstack(parts)
    present = np.flatnonzero(rows)
    shown = present[np.argsort(p[present], kind="stable")[:_MOST_GROUPS]]
    # All rows, and then the worst first.
    shown = shown[np.lexsort([right[shown] / rows[shown], shown > 0])]
    right = right[shown]
    rows = rows[shown]
    places = -np.arange(len(shown))
    what = claim.words.capitalize()
    few = f" ({len(shown)} worst of {len(present):,})" if len(shown) < len(present) else ""
    ax.set(title=f"{what} by group{few}", xlabel=f"{what}, with its 90% interval")
    colours = np.where(p[shown] < SIGNIFICANCE / max(len(present), 1), RED, BLUE).tolist()
    ax.hlines(places, lower_bound(right, rows), upper_bound(right, rows), colours)
    ax.scatter(right / rows, places, c=colours, zorder=3, s=20)
    ax.axvline(float(1 - claim.bound), color=GREY, ls="--", lw=1)
    labels = [f"{label_text(names[at])} (n = {n:,.0f})" for at, n in zip(shown, rows, strict=True)]
    ax.set_yticks(places, labels, fontsize=8)
    ax.set_ylim(-max(len(shown), 1), 1)
    ax.xaxis.set_major_formatter(percent)


def _p_values(evaluation: Evaluation, ax: Axes) -> None:
    """The histogram of the true labels' smoothed p-values, which is flat under validity."""
    assert evaluation.outcomes.p_values
    uniform = evaluation.outcomes.p_values.uniform
    distance, p = ClaimTest(evaluation.claim).uniformity(uniform)
    ax.set(title=f"P-values of the true labels (KS {distance:.3f}, p = {p:.2g})")
    ax.set(xlabel="Smoothed p-value", ylabel="Density")
    ax.hist(uniform, 20, range=(0, 1), density=True, color=BLUE, rwidth=0.92)
    ax.axhline(1, color=GREY, ls="--", lw=1)


def _sizes(evaluation: Evaluation, ax: Axes) -> None:
    """The spread of the answers' sizes."""
    size = evaluation.outcomes.size
    assert size
    finite, what = size.values[np.isfinite(size.values)], size.title or size.words
    unbounded = len(evaluation) - len(finite)
    note = f" ({unbounded:,} unbounded not shown)" if unbounded else ""
    ax.set(title=f"{what} at {suffix(evaluation.level)}%{note}", xlabel=what, ylabel="Rows")
    if finite.dtype.kind != "f":
        ax.bar(*np.unique(finite, return_counts=True), color=BLUE)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif len(finite):
        ax.hist(finite, 40, range=(0, 1.04 * finite.max() or 1), color=BLUE, rwidth=0.92)


SHARED = {"coverage": _coverage, "groups": _groups, "p_values": _p_values, "sizes": _sizes}


def tradeoff(table: pd.DataFrame, evaluation: Evaluation, ax: Axes) -> Axes:
    """Each predictor's cost against its worst group's rate, under the names of an evaluation."""
    cost = evaluation.outcomes.cost
    claim = evaluation.claim
    end = suffix(evaluation.level)
    ax.set(title=f"Efficiency against {claim.name}", ylabel=f"Worst group's {claim.name}")
    ax.set(xlabel=f"{cost.words.capitalize()} (smaller is better)")
    ax.axhline(float(1 - claim.bound), color=GREY, ls="--", lw=1)
    columns = ["name", key_of(cost, end), f"worst_group_{claim.name}_{end}", "refuted"]
    for name, x, y, refuted in table.reindex(columns=columns).to_numpy():
        note = ", refuted" if refuted else "" if np.isfinite(x) else ", unbounded"
        ax.plot(x, y, "x" if refuted else "o", ms=8, label=f" {label_text(name)}{note}")
    ax.yaxis.set_major_formatter(percent)
    ax.margins(0.15)
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def timeline(history: pd.DataFrame, name: str, level: float, ax: Axes) -> Axes:
    """The claim's rate in each checked batch, against its date or the rows seen so far."""
    what = spelled_out(name).capitalize()
    if history.empty:
        ax.set(title=f"{what} over time: nothing has been checked yet")
        return ax
    rows, rates, alarms = (history[one].to_numpy() for one in ("rows", "coverage", "alarm"))
    judged = history["judged"].to_numpy()
    # Batches of one day, as after a replay, would pile up on one date.
    ends = history["end"]
    dated = ends.notna().all() and ends.max() - ends.min() >= pd.Timedelta(days=1)
    x = ends.to_numpy() if dated else rows.cumsum()
    ax.set(title=f"{what} over time", xlabel="Last date of the batch" if dated else "Rows checked")
    few = len(history) <= _MOST_BARS
    ax.set(ylabel=f"{what} of each batch")
    ax.axhline(level, color=GREY, ls="--", lw=1, label="Promised")
    if not few:
        mean = pd.DataFrame({"right": rates * judged, "rows": judged}).rolling(20, 1).sum()
        ax.plot(x, mean["right"] / mean["rows"], color="black", lw=1.2, label="Last 20 batches")
    for at, label, colour in ((~alarms, "No alarm", BLUE), (alarms, "Alarm", RED)):
        if at.any():
            ax.plot(x[at], rates[at], "o", color=colour, ms=5 if few else 2, label=label)
        if at.any() and few:
            right, n = rates[at] * judged[at], judged[at]
            ax.vlines(x[at], lower_bound(right, n), upper_bound(right, n), colour, alpha=0.5)
    versions = history["version"].to_numpy()
    changes = np.flatnonzero(versions[1:] != versions[:-1]) + 1
    for at in changes:
        ax.axvline(x[at], color=GREY, lw=0.6, alpha=0.6, zorder=0)
    if len(changes):
        starts = np.append(0, changes)[spaced(len(changes) + 1, 9)]
        top = ax.secondary_xaxis("top")
        top.set_xticks(
            date2num(x[starts]) if dated else x[starts],  # type: ignore[no-untyped-call]
            [f"v{versions[at]}" for at in starts],
            fontsize=8,
        )
        top.spines["top"].set_visible(False)
    if dated:
        margin = max(np.ptp(x) / 20, np.timedelta64(1, "D"))
        ax.set_xlim(x.min() - margin, x.max() + margin)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
    elif history["batch"].notna().all() and ends.isna().any():
        shown = spaced(len(x), 12)
        names = [label_text(name) for name in history["batch"].iloc[shown]]
        ax.set_xticks(x[shown], names, rotation=30, ha="right", fontsize=8)
        ax.set(xlabel="Batch")
    ax.yaxis.set_major_formatter(percent)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
