"""What all figures share. It does not import Matplotlib."""

from mlflow_conformal.core.errors import printable

BLUE, RED, GREY = "#1f6fb2", "#c8402f", "#8a8f98"


def percent(share: float, _: object) -> str:
    """A tick's label."""
    return f"{round(100 * share, 6) + 0:g}%"


def label_text(label: object) -> str:
    """A user's label, short and never read as a formula."""
    text = printable(label)
    return (text if len(text) <= 36 else text[:35] + "…").replace("$", r"\$")
