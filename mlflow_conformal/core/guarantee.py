"""The kinds of promise that a predictor can make."""

from enum import StrEnum


class Guarantee(StrEnum):
    """What is proven about coverage, where ε is 1 − confidence."""

    FINITE_SAMPLE = "finite-sample"
    CROSS = "1-2eps"
    LONG_RUN = "long-run"
    APPROXIMATE = "approximate"

    @property
    def statement(self) -> str:
        """The promise, in a sentence."""
        return _STATEMENTS[self]


_STATEMENTS = {
    Guarantee.FINITE_SAMPLE: "finite-sample: coverage is at least 1 − ε on exchangeable rows",
    Guarantee.CROSS: "1 − 2ε: proven on exchangeable rows; coverage is usually near 1 − ε",
    Guarantee.LONG_RUN: "long-run: the stream's coverage tends to 1 − ε while it keeps adapting",
    Guarantee.APPROXIMATE: "approximate: coverage is usually near 1 − ε, without a proof",
}
