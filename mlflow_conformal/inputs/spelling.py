"""How text is spelt, described without keeping it, so that a reader's changes can be undone."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

from mlflow_conformal.core.categories import spell

# Text that pandas' CSV reader, and so MLflow's server, takes for a missing value.
GAP_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan", "None"}
)
_TRUTH_WORDS = ("true", "false")
_WHOLE = re.compile("[0-9]+")


def tidied(text: str) -> str:
    """Text as our own file reader spells it."""
    return unicodedata.normalize("NFC", text).strip()


def as_parsed(text: str) -> str | None:
    """How ``text`` is spelt if a CSV reader can take it for a number or a truth value."""
    if text.lower() in _TRUTH_WORDS:
        return text.capitalize()
    try:
        return spell(float(text)) if text not in GAP_WORDS else None
    except ValueError:
        return None


def is_fixed_word(text: str) -> bool:
    """Whether it is a word for a gap or a truth value, which says nothing about anyone."""
    return text in GAP_WORDS or text.lower() in _TRUTH_WORDS


def format_of(texts: Collection[str]) -> dict[str, Any]:
    """The arguments of a ``ColumnType`` that describe these distinct values."""
    words = {text for text in texts if is_fixed_word(text)}
    numbers = [text for text in texts if text not in words and as_parsed(text)]
    return {"fragile": sorted(words), "digits": _digits(numbers), "padding": _padding(texts)}


def _digits(numbers: Collection[str]) -> int | None:
    """The width to which zeros pad these numbers: 0 if they are plain, None if no width fits."""
    width = max((len(text) for text in numbers if text.startswith("0") and text != "0"), default=0)
    if all(_WHOLE.fullmatch(text) for text in numbers):
        return width if all(t == (t.lstrip("0") or "0").zfill(width) for t in numbers) else None
    return 0 if all(as_parsed(text) == text for text in numbers) else None


def zero_padded(number: str, digits: int | None) -> str | None:
    """A plainly spelt number in a column's format, or None if that does not settle it."""
    if digits is None or (digits and not _WHOLE.fullmatch(number)):
        return None
    return number.zfill(digits)


def _padding(texts: Iterable[str]) -> tuple[str, str] | None:
    """The spaces before and after every value, or None if they differ."""
    found = set()
    for text in texts:
        if not unicodedata.is_normalized("NFC", text):
            return None
        if core := text.strip():
            before, _, after = text.partition(core)
            found.add((before, after))
    return None if len(found) > 1 else next(iter(found), ("", ""))
