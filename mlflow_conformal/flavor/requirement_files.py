"""Read a nested model's requirements so that they mean the same in the outer model's file."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlflow_conformal.core.errors import ConformalError

_LINE = re.compile(r"(?:(?P<option>--[\w-]+|-\w)[\s=]*)?(?P<value>.*)")
_COMMENT_OR_HASH = re.compile(r"(^|\s)#.*|\s--hash[\s=]+\S+")
_INCLUDES = {"-r": False, "--requirement": False, "-c": True, "--constraint": True}
_TAKE_A_PATH = ("-f", "--find-links", "-e", "--editable")
# These would hold for our own pins too, which have no hashes and come from an index.
_DROPPED = ("--no-index", "--require-hashes")


def read_lines(
    file: Path, root: Path, constrains: bool = False, within: tuple[Path, ...] = ()
) -> Iterator[tuple[str, bool]]:
    """Each line, with paths from ``root``, and whether it is only a constraint."""
    if not file.is_file() and within:
        raise ConformalError(
            f"The underlying model's requirements include {file.name}, which it does not hold. "
            "Give the whole list in pip_requirements."
        )
    if not file.is_file() or file.resolve() in within:
        return
    for raw in file.read_text(encoding="utf-8-sig").replace("\\\n", " ").splitlines():
        line = _COMMENT_OR_HASH.sub("", raw).strip()
        option, value = _LINE.findall(line)[0]
        if option in _INCLUDES and "://" not in value:
            chain = (*within, file.resolve())
            yield from read_lines(file.parent / value, root, _INCLUDES[option], chain)
        elif line and option not in _DROPPED:
            is_path = option in _TAKE_A_PATH or (not option and re.search(r"/|\.(whl|gz)$", value))
            path = file.parent / value.partition(";")[0].strip()
            if is_path and path.is_relative_to(root) and path.exists():
                moved = path.relative_to(root).as_posix()
                line = f"{option} ./{moved} {''.join(value.partition(';')[1:])}".strip()
            yield line, constrains
