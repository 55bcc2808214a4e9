"""Sixteen clients on the local server for a minute."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.serving import client, save_ours
from benchmarks.timing import header, row
from mlflow_conformal.cli.server import serving

CLIENTS = 16


def run() -> None:
    """Print the table. A failed or wrong reply stops the run."""
    header("Seconds", "Requests", "Server memory, MB")
    folder, frame = save_ours(8, 4000)
    with serving(folder) as server, ThreadPoolExecutor(CLIENTS) as pool:
        bodies = [
            {"dataframe_split": frame[i : 1 + 4 * i].to_dict("split", index=False)}
            for i in range(CLIENTS)
        ]
        expected, total = [client(server, body)() for body in bodies], 0

        def hammer(number: int) -> int:
            post, deadline, sent = client(server, bodies[number]), time.monotonic() + 15, 0
            while time.monotonic() < deadline:
                if post() != expected[number]:
                    raise AssertionError("A reply under load differs from the same reply alone")
                sent += 1
            return sent

        for seconds in (15, 30, 45, 60):
            total += sum(pool.map(hammer, range(CLIENTS)))
            memory = max(
                p.memory_info().rss for p in psutil.Process(server.pid).children(recursive=True)
            )
            row(seconds, f"{total:,}", memory / 1e6)
