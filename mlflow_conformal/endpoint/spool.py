"""Answers on this machine's disk, from before they are sent until MLflow has them.

The spool is one SQLite file, which every worker writes and any process may drain. A drain that is
cut short leaves its answers there, and the reader counts each answer once.
"""

import pickle
import sqlite3
import threading
from collections import defaultdict
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_conformal.core.errors import as_conformal_error
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.endpoint.inbox import HOME_VARIABLE, Inbox
from mlflow_conformal.endpoint.records import SERVED_AT, VERSION, Record, joined, to_table

LIMIT_BYTES = 2**30
ROWS_A_FILE = 50_000
_PAGE_BYTES, _BYTES_A_DRAIN = 4096, 2**25
_FILE = "spool.db"


class Spool:
    """The writing end, for the threads of one process."""

    def __init__(self, inbox: Inbox) -> None:
        self._lock = threading.Lock()
        with as_conformal_error(
            f"Opening a spool in {inbox.folder} (set {HOME_VARIABLE} to move it)"
        ):
            inbox.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            inbox.folder.mkdir(0o700, exist_ok=True)
            with closing(_connect(inbox, "opening.db", 60)) as turn:
                turn.execute("BEGIN EXCLUSIVE")  # SQLite does not wait to change the journal mode.
                self._database = _connect(inbox, _FILE, 60)
                self._database.executescript(
                    f"PRAGMA page_size={_PAGE_BYTES}; PRAGMA auto_vacuum=INCREMENTAL;"
                    "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
                    f"PRAGMA journal_size_limit={2**22};"
                    f"PRAGMA max_page_count={LIMIT_BYTES // _PAGE_BYTES};"
                    "CREATE TABLE IF NOT EXISTS requests (record BLOB)"
                )

    def add(self, shared: dict[str, Any], record: Record) -> None:
        """Keep a request's answers, with the values that they share. This outlasts the process."""
        columns = [
            (name, one.dtype.str, one.shape, one.tolist() if one.dtype == object else one.tobytes())
            for name, one in record.items()
        ]
        content = pickle.dumps((shared, columns), protocol=5)
        with self._lock:
            self._database.execute("INSERT INTO requests VALUES (?)", (content,))


def _connect(inbox: Inbox, name: str, seconds: float) -> sqlite3.Connection:
    return sqlite3.connect(
        inbox.folder / name, seconds, isolation_level=None, check_same_thread=False
    )


def drain(inbox: Inbox, seconds: float = 0) -> None:
    """Deliver what has been spooled so far, unless another process goes on doing so for so long."""
    if not (inbox.folder / _FILE).exists():
        return
    with closing(_connect(inbox, "draining.db", seconds)) as turn:
        try:
            turn.execute("BEGIN EXCLUSIVE")  # A lock that ends with its process.
        except sqlite3.OperationalError:
            return
        with closing(_connect(inbox, _FILE, 60)) as database:
            [last] = database.execute("SELECT max(rowid) FROM requests").fetchone()
            done = 0
            while done < (last or 0):
                done, requests = _oldest(database)
                inbox.deliver(_tables(requests))
                database.executescript(
                    f"DELETE FROM requests WHERE rowid <= {done}; PRAGMA incremental_vacuum;"
                    "PRAGMA wal_checkpoint"
                )


def _oldest(database: sqlite3.Connection) -> tuple[int, list[Any]]:
    """The row id up to which they go, and as many requests as one drain takes."""
    requests, size, done = [], 0, 0
    with closing(database.execute("SELECT rowid, record FROM requests ORDER BY rowid")) as rows:
        while size < _BYTES_A_DRAIN and (row := rows.fetchone()):
            done, size = row[0], size + len(row[1])
            requests.append(pickle.loads(row[1]))
    return done, requests


def _tables(requests: list[Any]) -> list[pa.Table]:
    """The requests as tables that each hold one version's answers."""
    alike, by_version = defaultdict(list), defaultdict(list)
    for shared, columns in requests:
        form = tuple((name, dtype, shape[1:]) for name, dtype, shape, _ in columns)
        alike[shared[VERSION], form].append((shared, columns))
    for (version, form), same in alike.items():
        sizes = [columns[0][2][0] for _, columns in same]
        record = {k: np.repeat([shared[k] for shared, _ in same], sizes) for k in same[0][0]}
        for place, (name, dtype, shape) in enumerate(form):
            parts = [columns[place][3] for _, columns in same]
            if np.dtype(dtype) == object:
                values = np.array([cell for part in parts for cell in part], object)
            else:
                values = np.frombuffer(b"".join(parts), dtype)
            record[name] = values.reshape(sum(sizes), *shape)
        by_version[version].append(to_table(record | {SERVED_AT: record[SERVED_AT].view("M8[ns]")}))
    whole = [joined(tables).sort_by(SERVED_AT) for tables in by_version.values()]
    return [table[piece] for table in whole for piece in pieces(len(table), ROWS_A_FILE)]
