"""The kinds of promise that a predictor can make."""

from enum import StrEnum


class Guarantee(StrEnum):
    """What is proven about a promise such as coverage, where ε is 1 − confidence."""

    FINITE_SAMPLE = "finite-sample"
    CROSS = "1-2eps"
    LONG_RUN = "long-run"
    APPROXIMATE = "approximate"

    @property
    def statement(self) -> str:
        """The promise, in a sentence."""
        return _STATEMENTS[self]


_STATEMENTS = {
    Guarantee.FINITE_SAMPLE: "finite-sample: on exchangeable rows, the confidence level holds",
    Guarantee.CROSS: "1 − 2ε: on exchangeable rows, misses are at most twice those asked for",
    Guarantee.LONG_RUN: "long-run: coverage tends to its level while the stream keeps adapting",
    Guarantee.APPROXIMATE: "approximate: nothing is proven about coverage, so measure it",
}
