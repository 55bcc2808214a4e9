"""Times with and without zones. Neither is ever taken for the other."""

from datetime import tzinfo

import pandas as pd
from pandas.api import types

from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing

# Spark hands instants to pandas as the clock times of its session. Under this key, a frame's
# ``attrs`` give that zone for each such column.
SESSION_ZONES = "mlflow_conformal.session_zones"
_OFFSET = r"(?:T\d\d|:\d\d)[\d:.]*\s?(?:Z|[+-]\d\d(?::?\d\d)?)\s*$"


def _states_offset(texts: pd.Series) -> pd.Series:
    return texts.str.contains(_OFFSET, na=False)


def has_zones(texts: pd.Series) -> bool:
    """Whether any of these times states its offset from UTC."""
    return bool(_states_offset(texts).any())


def refuse_mixed_zones(texts: pd.Series, title: str) -> None:
    """Raise if only some of these times state their offset."""
    if (zoned := _states_offset(texts)).any():
        bare = (texts.notna() & ~zoned).to_numpy(bool)
        refuse_rows(bare, f"{title} has time zones, but none", "Give every time one, or none.")


def as_times(column: pd.Series, title: str, zone: tzinfo | None, clock: str = "") -> pd.Series:
    """Times in ``zone``. For None they are clock times, of the zone ``clock`` if that is known."""
    if types.is_datetime64_any_dtype(column.dtype):
        return _in_zone(column, title, zone, clock)
    texts = column.astype("string")
    zoned = _states_offset(texts).to_numpy(bool)

    def read(some: pd.Series, utc: bool) -> pd.Series:
        return _in_zone(_parsed(column, some, title, utc), title, zone, clock)

    if zoned.all() or not zoned.any():
        return read(texts, bool(zoned.any()))
    return read(texts.where(zoned), True).where(zoned, read(texts.mask(zoned), False))


def _parsed(column: pd.Series, texts: pd.Series, title: str, zoned: bool) -> pd.Series:
    times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=zoned)
    unread = times.isna().to_numpy() | types.is_numeric_dtype(column.dtype)
    bad = unread & texts.notna().to_numpy()
    if bad.any():
        raise ConformalError(
            f"{title} holds dates, but has something else in {count(int(bad.sum()))}: "
            f"{listing(column[bad].tolist(), 3)}. Write dates as 2024-05-01 or 2024-05-01T09:00:00."
        )
    return times


def _in_zone(times: pd.Series, title: str, zone: tzinfo | None, clock: str) -> pd.Series:
    if (times.dt.tz is None) == (zone is None):
        return times if zone is None else times.dt.tz_convert(zone)
    if zone is None and clock:
        return times.dt.tz_convert(clock).dt.tz_localize(None)
    fault, remedy = (
        ("needs a time zone, but has none", "Add it, as in 2024-05-01T09:00+02:00.")
        if zone is not None
        else ("had no time zone at calibration, but has one", "Send local times without it.")
    )
    refuse_rows(times.notna().to_numpy(), f"{title} {fault}", remedy)
    return times.dt.tz_localize(zone)


def from_session(times: pd.Series, title: str, zone: tzinfo | None) -> pd.Series:
    """The instants that Spark gave as clock times of ``zone``."""
    instants = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    refuse_rows(
        (instants.isna() & times.notna()).to_numpy(),
        f"{title} is ambiguous, because the clocks of Spark's session change then,",
        "Set spark.sql.session.timeZone to UTC.",
    )
    return instants
