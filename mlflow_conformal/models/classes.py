"""Which class each column of a model's output stands for, and on what scale."""

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.checks import as_finite, refuse_rows
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, ColumnName, TableLike

Scale: TypeAlias = Literal["probabilities", "logits", "counts"]
# Where the order of the classes was read.
Source: TypeAlias = Literal["model", "names", "classes", "assumed"]

_CONTRACT = (
    "A classifier must give a probability or a logit for each class, as an array or as a table "
    "with the labels in its column names; with two classes, that of one is enough. Output(model, "
    "kind=…, column=…) says which output to read, and whether it holds logits."
)
_CHANCE = r"(?:p|pr|prob|proba|probability(?:.of)?|score)"
_BACKWARDS_Z = 4


class ClassOutput(Part, kind="class_output"):
    """How to read a classifier's output.

    Parameters
    ----------
    names
        If the output is a table, its column for each class. By default the labels themselves, where
        the table has them.
    single
        The position of the class that an output of one column stands for.
    scale
        ``probabilities``, ``logits``, or ``counts`` such as votes and percentages.
    source
        Where the order of the classes was read.
    """

    def __init__(
        self,
        names: list[str] | None = None,
        single: int = 1,
        scale: Scale = "probabilities",
        source: Source = "assumed",
    ) -> None:
        self.names = names
        self.single = single
        self.scale = scale
        self.source = source

    def probabilities(self, output: TableLike, classes: Array, rows: int) -> Array:
        """Checked probabilities, of shape ``(rows, classes)``."""
        if isinstance(output, pd.DataFrame):
            present = {spell(name): name for name in output.columns}
            wanted = self.names or [spell(label) for label in classes]
            if all(name in present for name in wanted):
                output = output[[present[name] for name in wanted]]
        array = np.asarray(output)
        single = array.shape in ((rows,), (rows, 1))
        if single and (len(classes) != 2 or array.dtype.kind != "f"):
            raise labels_only()
        values = as_finite(array, "The model's probability")
        if single:
            one = special.expit(values.ravel()) if self.scale == "logits" else values.ravel()
            refuse_rows((one < 0) | (one > 1), "The model's output is no probability", _CONTRACT)
            return np.stack([1 - one, one] if self.single else [one, 1 - one], axis=1)
        if array.shape != (rows, len(classes)):
            raise ConformalError(
                f"The model's output has shape {array.shape}, not {(rows, len(classes))}. "
                + _CONTRACT
            )
        if self.scale == "counts":
            return as_finite(values / values.sum(axis=1, keepdims=True), "The model's probability")
        return np.asarray(special.softmax(values, axis=1)) if self.scale == "logits" else values


def labels_only() -> ConformalError:
    """The error for a model that gives no probabilities."""
    return ConformalError(f"The model gives labels, not probabilities. {_CONTRACT}")


def values_only() -> ConformalError:
    """The error for a classifier whose output was declared to be amounts."""
    return ConformalError(
        "kind='values' is for a regressor. A classifier gives 'probabilities' or 'logits'."
    )


def could_be_labels(output: TableLike) -> bool:
    """Whether the output is one column without fractions."""
    array = np.asarray(output)
    if array.ndim > 1 and array.shape[1:] != (1,):
        return False
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def scale_of(output: TableLike, kind: str | None = None) -> Scale:
    """What the numbers in an output are: the ``kind`` given, or what their range and sums show."""
    if kind == "logits":
        return "logits"
    values = as_finite(output, "The model's probability")
    if kind == "probabilities" and not -1e-6 <= values.min() <= values.max() <= 1 + 1e-6:
        raise ConformalError(
            f"The model's output runs from {values.min():.3g} to {values.max():.3g}, so it does "
            "not hold probabilities. Pass kind='logits' if it holds those."
        )
    if values.min() >= -1e-6 and (values.max() <= 1 + 1e-6 or values.size == len(values)):
        return "probabilities"
    sums = values.reshape(len(values), -1).sum(axis=1)
    return "counts" if values.min() >= 0 and np.ptp(sums) <= 0.05 * sums.min() else "logits"


def match_classes(
    names: Sequence[ColumnName] | None, width: int, labels: Array, declared: Array | None
) -> tuple[Array, ClassOutput]:
    """The classes of an output of ``width`` columns, which may have ``names``.

    An order is assumed only for the labels 0 … k − 1 and for booleans.
    """
    known = pd.Index(pd.unique(labels)).dropna() if declared is None else pd.Index(declared)
    spelt = [spell(name) for name in ([] if names is None else names)]
    numbered = spelt == [str(position) for position in range(len(spelt))]
    if not numbered and width > 1 and (stems := _stems(spelt, known)):
        by_stem = {_folded(label): label for label in known}
        if declared is not None:
            columns = dict(zip(map(_folded, stems), spelt, strict=True))
            return declared, ClassOutput([columns[stem] for stem in by_stem], source="names")
        absent = _number if known.dtype.kind in "iuf" else str
        found = [by_stem[_folded(s)] if _folded(s) in by_stem else absent(s) for s in stems]
        return np.asarray(pd.Index(found)), ClassOutput(spelt, source="names")
    if not numbered and width == 1 and len(known) == 2:
        classes = np.asarray(known.sort_values()) if declared is None else declared
        named = [place for place, label in enumerate(classes) if _is_chance_of(spelt[0], label)]
        if len(named) == 1:
            return classes, ClassOutput(single=named[0], source="names")
    if declared is not None:
        return declared, ClassOutput(spelt or None, source="classes")
    return _codes(known, max(width, 2), spelt), ClassOutput(spelt or None)


def _folded(label: object) -> str:
    """A label as a column's name may spell it. Single letters keep their case."""
    text = spell(label).replace(" ", "_")
    return text.lower() if len(text) > 1 else text


def _number(text: str) -> Any:
    return int(text) if text.lstrip("-").isdecimal() else text


def _stems(names: list[str], labels: pd.Index) -> list[str] | None:
    """The names without a start and an end that all share, if that leaves each label once."""
    wanted = {_folded(label) for label in labels}
    if len(wanted) < max(len(labels), 1):  # Labels that differ only in case are matched exactly.
        return None
    first = min(wanted)
    for name in names:
        for found in re.finditer(f"(?={re.escape(first)})", name.replace(" ", "_"), re.IGNORECASE):
            start, end = name[: found.start()], name[found.start() + len(first) :]
            if all(one.startswith(start) and one.endswith(end) for one in names):
                stems = [one[len(start) : len(one) - len(end)] for one in names]
                folded = set(map(_folded, stems))
                if wanted <= folded and len(folded) == len(names):
                    return stems
    return None


def _is_chance_of(name: str, label: object) -> bool:
    """Whether a name such as ``p_churn`` or ``churn probability`` means this label and no more."""
    pattern = rf"(?:{_CHANCE}[_ .:(\[]?)?{re.escape(_folded(label))}[)\]]?(?:_{_CHANCE})?"
    return re.fullmatch(pattern, name.replace(" ", "_"), re.IGNORECASE) is not None


def _codes(labels: pd.Index, width: int, names: list[str]) -> Array:
    found = {spell(label) for label in labels}
    if width == 2 and found <= {"False", "True"}:
        return np.array([False, True])
    if found <= {str(code) for code in range(width)}:
        by_code = sorted(labels, key=lambda label: int(spell(label)))
        return np.asarray(pd.Index(by_code)) if len(found) == width else np.arange(width)
    columns = f"The model's columns, {listing(names)}, do" if names else "The model's output does"
    raise ConformalError(
        f"{columns} not say which is the probability of which label ({listing(labels.tolist())}). "
        f"Pass classes=[…] (--classes) with {width} labels in the order of the model's columns; "
        "a single column stands for the second of two."
    )


def backwards_class(probabilities: Array, codes: Array) -> int | None:
    """A class whose probability is clearly lower in its own rows than in the others, if any."""
    rows, sizes = len(codes), np.bincount(codes, minlength=probabilities.shape[1])
    centered = probabilities - probabilities.mean(axis=0)
    excess = np.bincount(codes, centered[np.arange(rows), codes], len(sizes))
    error = np.sqrt((centered**2).mean(axis=0) * sizes * (rows - sizes) / rows)
    backwards = np.flatnonzero(excess < -_BACKWARDS_Z * np.maximum(error, 1e-9))
    return int(backwards[0]) if len(backwards) else None


def better_order(probabilities: Array, codes: Array) -> Array | None:
    """The class of each column under which the model is right clearly more often, if any."""
    from scipy.optimize import linear_sum_assignment

    width, chosen = probabilities.shape[1], probabilities.argmax(axis=1)
    if width**2 > len(codes):  # Some order would fit by chance.
        return None
    counts = np.bincount(chosen * width + codes, minlength=width**2).reshape(width, width)
    # By the share of each class's rows, so that no order wins by naming the commonest.
    shares = counts / np.maximum(counts.sum(axis=0), 30)
    order: Array = linear_sum_assignment(shares, maximize=True)[1]
    gains = (order[chosen] == codes).astype(int) - (chosen == codes)
    clear = gains.sum() > _BACKWARDS_Z * np.linalg.norm(gains)
    return order if clear and shares[np.arange(width), order].sum() > shares.trace() + 0.3 else None
