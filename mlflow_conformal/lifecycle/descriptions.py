"""Lead the descriptions of a registered model and its versions with their state.

A comment lists a hash of each line that we wrote. Every other line is the user's, and stays.
"""

import re
import warnings
import zlib
from collections.abc import Iterable

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.errors import printable
from mlflow_conformal.lifecycle.standing import ALARM, Standing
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
    lines = _COMMENT.sub("", description or "").splitlines()
    own = "\n".join(line for line in lines if _hash(line) not in ours).strip("\n")
    for kept in (paragraphs[:n] for n in range(len(paragraphs), 0, -1)):
        comment = f"[//]: # (mlflow-conformal wrote the lines {' '.join(map(_hash, kept))})"
        if len(text := "\n\n".join([*kept, comment, *filter(None, [own])])) <= _LONGEST:
            return text
    return own


def _facts(standing: Standing) -> list[str]:
    return [
        f"**{one.heading}.** {as_text(one.text)}" + f" [Evidence]({one.link})" * bool(one.link)
        for one in standing.facts
    ]


def _aliases(version: ModelVersion) -> str:
    return ", ".join(f"@{alias}" for alias in sorted(version.aliases))


def _of_version(standing: Standing) -> list[str]:
    aliases = _aliases(standing.version)
    lead = f"**{as_text(standing.headline)}**" + f" It is live as {as_text(aliases)}." * bool(
        aliases
    )
    return [lead, *_facts(standing)]


def _of_model(standings: list[Standing]) -> list[str]:
    paragraphs = []
    for one in sorted(standings, key=lambda one: one.state != ALARM)[:_MOST_ALIASES]:
        paragraphs += [f"**{as_text(f'{one.headline} It is live as {_aliases(one.version)}.')}**"]
        paragraphs += _facts(one)
    return paragraphs or ["**No version is live.** Promote one to give it an alias."]


def refresh(name: str, versions: Iterable[object], predictor: Predictor | None = None) -> None:
    """Rewrite the leads of a model and of some versions. ``predictor`` is the first one's."""
    client = mlflow.MlflowClient()
    numbers = [str(one) for one in versions if one is not None]
    known = dict(zip(numbers, [predictor], strict=False))

    def read() -> tuple[list[str], dict[str, ModelVersion]]:
        live = [*dict.fromkeys(map(str, client.get_registered_model(name).aliases.values()))]
        return live, {n: client.get_model_version(name, n) for n in {*numbers, *live}}

    try:
        written = None
        # Another process may write an older state over ours, unless each looks again afterwards.
        for _ in range(_ATTEMPTS):
            live, found = read()
            if written == (state := {n: (one.tags, one.aliases) for n, one in found.items()}):
                return
            every = {n: Standing(version, known.get(n)) for n, version in found.items()}
            for number in (n for n in numbers if every[n].predictor is not None):
                text = with_lead(found[number].description, _of_version(every[number]))
                client.update_model_version(name, number, text)
            lead, written = _of_model([every[n] for n in live]), state
            text = with_lead(client.get_registered_model(name).description, lead)
            client.update_registered_model(name, text)
    except MlflowException as error:
        warnings.warn(f"The description of {name!r} may be out of date: {error}", stacklevel=3)
