"""What a model shows about whether it was trained on some rows."""

from typing import NamedTuple

LEVEL = 1e-4


class Sign(NamedTuple):
    """The answer of ``training_evidence``.

    Attributes
    ----------
    checked
        Whether the model could have shown these rows to be its own.
    seen
        Whether it did.
    reason
        If it did, how: one clause for an error message.
    """

    checked: bool
    seen: bool
    reason: str


UNCHECKED = Sign(False, False, "")
