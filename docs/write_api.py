"""Write api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import mlflow_conformal as mc

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

Everything is a name in `mlflow_conformal`. `make docs` makes this page from the docstrings, and
`help()` on a name adds an example.

`X` is a pandas or Polars frame, an array, a sparse matrix, a list or a dict of columns. `y` is
aligned by position, or names a column of `X`. Predictors follow scikit-learn's conventions; to
`clone` one and keep its model fitted, wrap the model in `FrozenEstimator`.
"""
# The first pattern that a name's module or the name itself matches gives its section.
SECTIONS = {
    "Predictors": r"\.predictor\.|auto_calibrate|\.Distribution$",
    "Your own score, difficulty or task": r"contracts|\.Predictor$|Score$|\.Difficulty$",
    "Parts of a method": r"signals|models\.|tasks\.|Bootstrap",
    "Streams": r"online|StreamResult",
    "Evaluation": r"evaluation|compare$",
    "MLflow": r"flavor|lifecycle|endpoint|cli",
    "Errors and guarantees": r"core",
}
LAST = "Your own score, difficulty or task"


def _entries(body: str) -> Iterator[str]:
    for head, text in re.findall(r"^(\S.*)((?:\n +.*)*)", body, re.MULTILINE):
        name, _, kind = head.partition(" : ")
        yield f"`{name}`{f' ({kind})' * bool(kind)}: {' '.join(text.split())}".rstrip(": ")


def _text(thing: object) -> Iterator[str]:
    summary, *parts = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(thing) or "")
    yield summary
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        if title == "Returns":
            yield f"Returns {' '.join(_entries(body))}"
        elif title != "Examples":
            lead = "Attributes:\n\n" * (title == "Attributes")
            yield lead + "\n".join(f"- {entry}" for entry in _entries(body))


def _call(name: str, thing: object) -> str:
    is_result = inspect.isclass(thing) and "Parameters\n" not in (inspect.getdoc(thing) or "")
    if is_result or not callable(thing):
        return name
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(thing).parameters.values()
    names = [marks.get(one.kind, "") + one.name for one in parameters if one.name != "self"]
    return f"{name}({', '.join(names)})"


def _members(cls: type, written: dict[str, str]) -> Iterator[str]:
    """Each is described under the first class that has it."""
    shared: dict[str, list[str]] = {}
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        text = inspect.getdoc(member) or ""
        ours = str(getattr(function, "__module__", "")).startswith(mc.__name__)
        # Methods without sections are hooks that only the package calls.
        is_hook = inspect.isroutine(member) and not hasattr(member, "func") and "\n---" not in text
        if name[0] == "_" or not ours or not text or is_hook or inspect.isclass(member):
            continue
        if (first := written.setdefault(name + text, cls.__name__)) != cls.__name__:
            shared.setdefault(first, []).append(f"`{name}`")
            continue
        summary, *rest = _text(member)
        yield from [f"**`{_call(name, member)}`** {summary}", *rest]
    yield from (f"As for `{first}`: {', '.join(names)}." for first, names in shared.items())


def page() -> str:
    """The whole page."""
    things = {name: getattr(mc, name) for name in mc.__all__ if name != "__version__"}
    found: dict[str, list[str]] = {title: [] for title in sorted(SECTIONS, key=LAST.__eq__)}
    for name in sorted(things, key=lambda name: (name != "ConformalRegressor", name.lower())):
        path = f"{things[name].__module__}.{name}"
        found[next(t for t, pattern in SECTIONS.items() if re.search(pattern, path))].append(name)
    # What only a task of your own needs is described last, under Predictor.
    contract = ("answer", "fields", "judge", "params", "plots")
    written = {
        name + str(inspect.getdoc(getattr(mc.Predictor, name))): "Predictor" for name in contract
    }
    blocks = [INTRODUCTION.rstrip()]
    for title, names in found.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += [f"### `{_call(name, things[name])}`", *_text(things[name])]
            if inspect.isclass(thing := things[name]) and not issubclass(thing, mc.Column.__base__):
                blocks += _members(thing, written)
            elif thing is mc.Difficulty:
                blocks += [
                    one for one in _members(thing, written) if "Whether the subclass" not in one
                ]
    return "\n\n".join(blocks).replace("``", "`") + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
