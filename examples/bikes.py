"""Capital Bikeshare's hourly rentals, from Fanaee-T and Gama (2013), for two of the examples."""

import io
import zipfile
from urllib.request import urlopen

import pandas as pd

SOURCE = "https://archive.ics.uci.edu/static/public/275/bike+sharing+dataset.zip"
CALENDAR = ["mnth", "hr", "holiday", "weekday", "workingday"]
FEATURES = [*CALENDAR, "weathersit", "temp", "hum", "windspeed"]


def read_rentals(path: str | None) -> pd.DataFrame:
    """The file hour.csv, from ``path`` or else from the UCI repository."""
    if path is not None:
        return pd.read_csv(path, parse_dates=["dteday"])
    with urlopen(SOURCE) as download, zipfile.ZipFile(io.BytesIO(download.read())) as archive:
        return pd.read_csv(archive.open("hour.csv"), parse_dates=["dteday"])
