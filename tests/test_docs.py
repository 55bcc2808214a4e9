"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from synthetic import houses

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_snippets(page, store):
    names = {}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    assert "mc" in names


def test_command_snippets(cli, store):
    for seed, name in enumerate(["houses", "january", "offers", "february", "march"]):
        X, y = houses(2400, seed)
        X.assign(id=X.index.map("H{}".format), price=y).to_csv(f"{name}.csv", index=False)
    page = ROOT / "docs" / "command-line.md"
    for line in blocks(page, "console")[0].splitlines():
        cli(*shlex.split(line.removeprefix("$ mlflow-conformal")))
    assert str(store.get_model_version_by_alias("price", "champion").version) == "1"
    Path("variants.yaml").write_text(blocks(page, "yaml")[0])
    cli("compare", "march.csv", "--target", "price", "--variants", "variants.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
