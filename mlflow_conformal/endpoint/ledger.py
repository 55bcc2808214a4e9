"""Which answers an inbox has received, and which of them have a label.

One process at a time opens the ledger. It only adds files, and then points a tag at its new state,
so work that is cut short has changed nothing.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.core.categories import rows_by_code
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.index import Index
from mlflow_conformal.endpoint.records import (
    ANSWER_ID,
    SERVED_AT,
    VERSION,
    joined,
    key_hashes,
    to_record,
)
from mlflow_conformal.endpoint.spool import ROWS_A_FILE
from mlflow_conformal.lifecycle.journal import stated_size
from mlflow_conformal.lifecycle.lease import exclusively
from mlflow_conformal.lifecycle.runs import PREFIX

_STATE = f"{PREFIX}.ledger"
# Smaller files are copied together, so that a day's labels do not fetch a file for each request.
_SMALL_BYTES = 100_000
_DOWNLOADS, _FILES_A_ROUND = 8, 2_000
REPLAYED_ROWS, _REPLAYED_FILES = 100_000, 2_000


class Labelled(NamedTuple):
    """A file of answers with their labels, from one ``step``, of versions with one ``origin``."""

    path: str
    step: int
    origin: str
    rows: int


@dataclass
class State:
    """All that later steps need of the earlier ones.

    Attributes
    ----------
    step, folder
        How often it was committed, and the inbox's first folder that is unread.
    answers, settled
        The recorded answers, and those that have a label.
    segments, index
        The files of answers, and of the map from ids and keys to places in them.
    labelled, unmatched
        The latest files of labelled answers, and of labels that matched nothing.
    since
        When each origin served its earliest answer that has a label, in nanoseconds.
    """

    step: int = 0
    folder: int = 0
    answers: int = 0
    settled: int = 0
    segments: list[str] = field(default_factory=list)
    index: list[tuple[str, int]] = field(default_factory=list)
    labelled: list[Labelled] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    since: dict[str, int] = field(default_factory=dict)


class Match(NamedTuple):
    """What became of some labels.

    Attributes
    ----------
    labels, places
        For each answer that got its first label: that label's position, and the answer's place.
    unmatched, repeated, conflicting, reused
        Masks of the labels that match no answer; that came before; that came before with another
        value; and whose key was answered again after its label.
    """

    labels: Array
    places: Array
    unmatched: Array
    repeated: Array
    conflicting: Array
    reused: Array


class Ledger:
    """An answer's place is its segment's number times 2³², plus its row."""

    def __init__(self, inbox: Inbox) -> None:
        self.inbox, self.state = inbox, State()
        if (path := inbox.tags().get(_STATE)) is not None:
            self.state = State(**json.loads(inbox.fetch(path)))
        self.state.labelled = [Labelled(*one) for one in self.state.labelled]
        self._index = Index(inbox, self.state.index)

    def commit(self) -> None:
        """Make the changes last."""
        self._index.save()
        state = self.state
        state.step, state.index = state.step + 1, self._index.files
        later = np.cumsum([0, *(one.rows for one in state.labelled[:0:-1])])
        state.labelled = state.labelled[-min(int((later < REPLAYED_ROWS).sum()), _REPLAYED_FILES) :]
        path = f"ledger/{state.step:06d}-{secrets.token_hex(4)}.json"
        self.inbox.client.log_text(self.inbox.run_id, json.dumps(asdict(state)), path)
        self.inbox.set_tag(_STATE, path)
        self._index.tidy()

    def read(self, paths: Sequence[str], columns: Sequence[str] | None = None) -> list[pa.Table]:
        """Several files of the inbox at once."""
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            return list(pool.map(lambda path: self.inbox.read(path, columns), paths))

    def take_in(self) -> int:
        """Enter the answers that were delivered since the last step. Gives their number."""
        paths, self.state.folder = self.inbox.collect(self.state.folder)
        keys, before = [[ANSWER_ID], *self.inbox.keys()], self.state.answers
        small = [path for path in paths if (stated_size(path) or 0) < _SMALL_BYTES]
        large = sorted(set(paths) - set(small))
        names = list({name for key in keys for name in key})
        for piece in pieces(len(large), 3 * _DOWNLOADS):
            self._enter(large[piece], self.read(large[piece], names), keys)
        for piece in pieces(len(small), _FILES_A_ROUND):
            by_version = defaultdict(list)
            for table in self.read(small[piece]):
                by_version[table[VERSION][0].as_py()].append(table)
            whole = map(joined, by_version.values())
            tables = [one[part] for one in whole for part in pieces(len(one), ROWS_A_FILE)]
            self._enter([self.inbox.store(one, "segments") for one in tables], tables, keys)
        return self.state.answers - before

    def _enter(self, paths: list[str], tables: list[pa.Table], keys: list[list[str]]) -> None:
        if not paths:
            return
        first, self.state.segments = len(self.state.segments), self.state.segments + paths
        places = np.hstack([((first + n) << 32) + np.arange(len(t)) for n, t in enumerate(tables)])
        names = {name for key in keys for name in key}
        record = to_record(joined([one.select(names & {*one.column_names}) for one in tables]))
        ids = key_hashes({ANSWER_ID: record[ANSWER_ID]})
        new = ~pd.Index(ids).duplicated()  # An endpoint may deliver an answer twice.
        new[self._index.find(ids)[0]] = False
        self.state.answers += int(new.sum())
        self._index.add(ids[new], places[new])
        for key in (key for key in keys[1:] if set(key) <= record.keys()):
            keyed = new & np.all([pd.notna(record[name]) for name in key], axis=0)
            self._index.add(key_hashes({name: record[name][keyed] for name in key}), places[keyed])

    def match(self, hashes: Array, values: Array) -> Match:
        """Look labels up by the distinct ``hashes`` of their keys. ``values`` are hashes too."""
        labels, places = self._index.find(hashes)
        labels, places = take_rows((labels, places), np.argsort(places))  # Ids are random.
        known, earlier = self._index.find(places)

        def having(positions: Array) -> Array:
            return np.bincount(positions, minlength=len(hashes)) > 0

        before = having(labels[known])
        same = having(labels[known][earlier == values[labels[known]]])
        reused = before & having(np.delete(labels, known))
        fresh = ~before[labels]
        masks = ~having(labels), same & ~reused, before & ~same & ~reused, reused
        return Match(labels[fresh], places[fresh], *masks)

    def settle(self, places: Array, values: Array) -> None:
        """Note that these answers have labels with these hashes."""
        self._index.add(places, values)
        self.state.settled += len(places)

    def waiting_up_to(self, time: np.datetime64) -> int:
        """About how many answers have no label, although they were served no later than this."""
        if waiting := self.state.answers - self.state.settled:
            for table in self.read(self.state.segments, [SERVED_AT]):
                waiting -= int((to_record(table)[SERVED_AT] > time).sum())
        return waiting

    def answers_at(self, places: Array) -> Iterator[tuple[Array, pa.Table]]:
        """Positions in ``places`` and their records, a segment at a time."""
        groups = rows_by_code((places >> np.uint64(32)).astype(np.intp))
        for piece in pieces(len(groups), _DOWNLOADS):
            tables = self.read([self.state.segments[number] for number, _ in groups[piece]])
            for (_, rows), table in zip(groups[piece], tables, strict=True):
                yield rows, table.take(places[rows] & np.uint64(2**32 - 1))


@contextmanager
def opened(inbox: Inbox) -> Iterator[Ledger]:
    """The inbox's ledger, once no other process has it open."""
    with exclusively(inbox.name, inbox.channel):
        yield Ledger(inbox)
