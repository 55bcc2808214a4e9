"""Time two ways of doing one job, check that they agree, and print a table row."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

Job = Callable[[], Any]


def timed(job: Job, seconds: float = 1.0) -> tuple[float, Any]:
    """The median time in milliseconds, after one call to warm up, and the result."""
    start = time.perf_counter()
    result = job()
    first = time.perf_counter() - start
    times = [first] if first > 5 * seconds else []
    while sum(times) < seconds or (len(times) < 3 and first < seconds):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return 1000 * median(times), result


def row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    texts = [
        f"{c:,.0f}"
        if isinstance(c, float) and c >= 100
        else f"{c:.3g}"
        if isinstance(c, float)
        else str(c)
        for c in cells
    ]
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*names: str) -> None:
    """Start a table."""
    row(*names)
    row(*["---"] * len(names))


def race_header() -> None:
    """Start a table for ``race``."""
    header("Work", "Peer", "Peer, ms", "Ours, ms", "Ratio", "Goal")


def close(tolerance: float = 1e-9, share: float = 1.0) -> Callable[[Any, Any], bool]:
    """Agreement of at least ``share`` of the values, to within ``tolerance``."""

    def agree(ours: Any, theirs: Any) -> bool:
        a, b = (np.asarray(values, float).squeeze() for values in (ours, theirs))
        return a.shape == b.shape and np.isclose(a, b, 0, tolerance).mean() >= share

    return agree


def race(
    work: str,
    ours: Job,
    peers: list[tuple[str, Job]],
    goal: float = 2,
    agree: Callable[[Any, Any], bool] | None = None,
) -> None:
    """Compare with the fastest of the peers and their settings."""
    our_time, our_result = timed(ours)
    times = []
    for name, job in peers:
        peer_time, peer_result = timed(job)
        if not (agree or close())(our_result, peer_result):
            raise AssertionError(f"{work}: our answer differs from that of {name}")
        times.append((peer_time, name))
    _verdict(work, *min(times)[::-1], our_time, goal)


def duel(work: str, ours: Job, name: str, peer: Job, goal: float, agree: Any = None) -> None:
    """Compare with one peer, taking turns."""
    if not (agree or close())(ours(), peer()):
        raise AssertionError(f"{work}: our answer differs from that of {name}")
    _verdict(work, name, *in_turns([peer, ours]), goal)


def _verdict(work: str, name: str, peer_time: float, our_time: float, goal: float) -> None:
    ratio = peer_time / our_time
    shown = f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×"
    row(
        work, name, peer_time, our_time, shown, f"{goal}×" + (" **missed**" if ratio < goal else "")
    )


def in_turns(jobs: list[Job], seconds: float = 2.0) -> list[float]:
    """Each job's median time in milliseconds. They take turns, so that load hits all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [1000 * median(own) for own in times]
