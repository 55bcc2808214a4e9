"""The package's exceptions and warnings, and the phrases that their messages share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import SupportsFloat


class ConformalError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class SeenRowsError(ConformalError):
    """Rows that must be new to a predictor are not."""


class PremiseWarning(UserWarning):
    """The rows visibly break a premise of the guarantee, which is therefore approximate."""


class UnboundedWarning(UserWarning):
    """Some answers are unbounded, because their category has too few calibration rows."""


def count(number: int, noun: str = "row", plural: str = "") -> str:
    """Write ``1 row`` or ``1,200 rows``."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def spelled_out(name: str) -> str:
    """The name of a claim or a metric, for a sentence.

    >>> spelled_out("mean_width"), spelled_out("npv")
    ('mean width', 'negative predictive value')
    """
    return "negative predictive value" if name == "npv" else name.replace("_", " ")


def in_words(share: SupportsFloat) -> str:
    """A share as the simplest ratio that is near it.

    >>> in_words(0.897), in_words(0.95), in_words(0.44), in_words(0.9975)
    ('9 in 10', '19 in 20', '44 in 100', '9,975 in 10,000')
    """
    if (value := float(share)) in (0, 1):
        return "All" if value else "No"
    near = (
        n
        for n in (10, 20, 100, 1000)
        if abs(round(value * n) / n - value) <= min(0.005, (1 - value) / 20)
    )
    whole = next(near, 10_000)
    return f"{round(value * whole):,} in {whole:,}"


def listing(values: Iterable[object], most: int = 5) -> str:
    """Quote the first few values."""
    shown = [repr(value)[:80] for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")


def printable(text: object) -> str:
    """Text with control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def figure(value: object) -> str:
    """A number to about four digits, or other text made printable."""
    if not isinstance(value, float):
        return printable(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    # NumPy's strings would be quoted with the name of their type.
    names = {str(one).casefold(): str(one) if isinstance(one, str) else one for one in known}
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=1)
    if nearest:
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Choose from {listing(names.values(), 12)}."


@contextmanager
def as_conformal_error(culprit: str) -> Iterator[None]:
    """Report a failure in the user's code as ours, since a server hides other exceptions."""
    try:
        yield
    except (ConformalError, MemoryError):
        raise
    except Exception as error:
        raise ConformalError(f"{culprit} failed: {type(error).__name__}: {error}") from error
