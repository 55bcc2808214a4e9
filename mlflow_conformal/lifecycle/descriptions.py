"""Lead the descriptions of a registered model and its versions with their state.

A comment lists a hash of each line that we wrote. Every other line is the user's, and stays.
"""

import re
import warnings
import zlib
from collections.abc import Iterable

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.errors import printable
from mlflow_conformal.lifecycle.standing import Standing, alarms_first, holders_of
from mlflow_conformal.predictors.base import Predictor

_COMMENT = re.compile(r"\[//\]: # \(mlflow-conformal wrote the lines ([0-9a-f ]*)\)")
_MARKUP = re.compile(r"[][<>*`&\\|~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S\D)|(?<=www)\.")
_LONGEST, _MOST_ALIASES, _ATTEMPTS = 5000, 5, 4


def as_text(text: str) -> str:
    """Text in which Markdown finds no markup and no link."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", printable(text))


def _hash(line: str) -> str:
    return f"{zlib.crc32(line.strip().encode()):08x}"


def with_lead(description: str | None, paragraphs: list[str]) -> str:
    """The user's part of a description, after as many of the ``paragraphs`` as fit."""
    ours = " ".join(_COMMENT.findall(description or "")).split()
    lines = _COMMENT.sub("", description or "").split("\n")
    own = "\n".join(line for line in lines if _hash(line) not in ours).strip("\n")
    for kept in (paragraphs[:n] for n in range(len(paragraphs), 0, -1)):
        comment = f"[//]: # (mlflow-conformal wrote the lines {' '.join(map(_hash, kept))})"
        if len(text := "\n\n".join([*kept, comment, *filter(None, [own])])) <= _LONGEST:
            return text
    return own


def _paragraphs(standing: Standing) -> list[str]:
    paragraphs = [f"**{as_text(standing.headline)}**"]
    for heading, text, link in standing.facts:
        evidence = f" [Evidence]({link})" if link else ""
        paragraphs.append(f"**{heading}.** {as_text(text)}{evidence}")
    return paragraphs


def _of_model(live: Iterable[Standing]) -> list[str]:
    shown = alarms_first(live)[:_MOST_ALIASES]
    paragraphs = [paragraph for one in shown for paragraph in _paragraphs(one)]
    return paragraphs or ["**No version is live.** Promote one to give it an alias."]


def refresh(name: str, versions: Iterable[object], predictor: Predictor | None = None) -> None:
    """Rewrite the leads of a model and of some versions. ``predictor`` is the first one's."""
    client = mlflow.MlflowClient()
    numbers = [str(one) for one in versions if one is not None]
    known = dict(zip(numbers, [predictor], strict=False))
    written = None
    try:
        # Another process may write an older state over ours, unless each looks again afterwards.
        for _ in range(_ATTEMPTS):
            live = holders_of(client.get_registered_model(name))
            found = live | {n: client.get_model_version(name, n) for n in numbers if n not in live}
            state = {n: (version.tags, version.aliases) for n, version in found.items()}
            if state == written:
                return
            standings = {n: Standing(version, known.get(n)) for n, version in found.items()}
            for number in numbers:
                if standings[number].predictor is not None:
                    text = with_lead(found[number].description, _paragraphs(standings[number]))
                    client.update_model_version(name, number, text)
            lead = _of_model(standings[number] for number in live)
            text = with_lead(client.get_registered_model(name).description, lead)
            client.update_registered_model(name, text)
            written = state
    except MlflowException as error:
        warnings.warn(f"The description of {name!r} may be out of date: {error}", stacklevel=3)
