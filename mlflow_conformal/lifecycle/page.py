"""The status page: one HTML file that runs no script and fetches nothing."""

import base64
from collections.abc import Callable, Sequence
from html import escape
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

import mlflow
import pandas as pd

from mlflow_conformal.flavor.connection import server_address
from mlflow_conformal.lifecycle.standing import ALARM, FAILED, NO_ALARM, SHORT, Fact, when

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 52rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { font-size: 1.15rem; margin: 1.6rem 0 .5rem }
small { color: #59636e } img { width: 100% }
dl { display: grid; grid-template-columns: minmax(6rem, max-content) 1fr;
     gap: .4rem 1.2rem; margin: 0 }
dt { font-weight: 600; max-width: 30vw } dd { margin: 0 }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #d1d9e0 }
.state { margin-top: 1.2rem; padding: 1rem 1.2rem; border-left: 6px solid #818b98;
         background: #f6f8fa }
.state h2 { margin-top: 0 }
.alarm { border-color: #cf222e; background: #ffebe9 }
.doubt { border-color: #9a6700; background: #fff8c5 }
.calm { border-color: #1a7f37; background: #dafbe1 }
"""
_CLASSES = {ALARM: "alarm", FAILED: "alarm", SHORT: "doubt", NO_ALARM: "calm"}


class Section(NamedTuple):
    """A heading over facts, a table or a figure. One with a ``state`` stands out."""

    heading: str
    facts: Sequence[Fact] = ()
    table: pd.DataFrame | None = None
    figure: "Callable[[Axes], object] | None" = None
    state: str | None = None


def as_page(name: str, sections: Sequence[Section]) -> str:
    """The page of a registered model."""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Status of {escape(name)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(name)}</h1><small>As of {when(pd.Timestamp.now("UTC"))}</small>
{"".join(map(_section, sections))}</body></html>
"""


def _section(section: Section) -> str:
    kind = f' class="state {_CLASSES.get(section.state, "")}"' if section.state else ""
    facts = "".join(
        f"<dt>{escape(one.heading)}</dt><dd>{escape(one.text)}{_link(one.link)}</dd>"
        for one in section.facts
    )
    table = "" if section.table is None else section.table.to_html(index=False, border=0)
    figure = "" if section.figure is None else _image(section.figure)
    heading = f"<h2>{escape(section.heading)}</h2>"
    return f"<section{kind}>{heading}<dl>{facts}</dl>{table}{figure}</section>\n"


def _link(path: str | None) -> str:
    """Only a tracking server has pages to link to."""
    server = server_address(mlflow.get_tracking_uri())
    if path is None or server is None:
        return ""
    return f' <a href="{escape(server)}/{escape(path)}" target="_top">Evidence</a>'


def _image(draw: "Callable[[Axes], object]") -> str:
    from mlflow_conformal.evaluation.plots import blank

    figure = (ax := blank()).get_figure(root=True)
    assert figure is not None
    figure.set_size_inches(9, 3.4)
    draw(ax)
    figure.savefig(png := BytesIO(), format="png", dpi=130)
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="A chart of the checked batches" src="data:image/png;base64,{data}">'
