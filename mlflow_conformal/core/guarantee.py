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
        """Its name, and when the promise holds."""
        return f"{self.value}. {self.caveat}"

    @property
    def caveat(self) -> str:
        """When the promise holds, in a sentence."""
        return _CAVEATS[self]


_CAVEATS = {
    Guarantee.FINITE_SAMPLE: "This is proven while new rows are like the calibration rows.",
    Guarantee.CROSS: "On rows like the training rows, at most twice as many misses are proven.",
    Guarantee.LONG_RUN: "This holds on average over time, while the model keeps adapting.",
    Guarantee.APPROXIMATE: "This is not proven, so keep measuring it.",
}
