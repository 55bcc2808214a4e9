"""Turn a file's bytes into text. Bytes do not say their code page, so nothing is guessed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from mlflow_conformal.core.errors import ConformalError


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """The text in the stated encoding; or else in UTF-8, or UTF-16 if it has that mark."""

    def stream() -> Any:
        return pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None, 2**16)

    with stream() as start:
        marked = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    name = codecs.lookup(encoding or ("utf-16" if marked else "utf-8")).name
    codec = "utf-8-sig" if name == "utf-8" else name
    try:
        with io.TextIOWrapper(stream(), codec, newline="") as text:
            yield text
    except UnicodeDecodeError:
        with io.TextIOWrapper(stream(), codec, "replace") as text:
            number, line = next(pair for pair in enumerate(text, 1) if "\ufffd" in pair[1])
        shown = line[max(line.index("\ufffd") - 60, 0) :][:80].strip()
        raise ConformalError(
            f"Line {number} is not {name.upper()} text: {shown!r}. Name the file's encoding, as in "
            "--encoding cp1252, which is Excel's usual choice."
        ) from None
