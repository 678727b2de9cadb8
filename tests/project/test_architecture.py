"""The architecture page has the code's own tables, and the docs name only paths that exist."""

import re
import tomllib

import pytest

from tests.project.test_docs import PAGES, ROOT, name_of
from trioagent.records._calls import ATTEMPT_ENDINGS, ATTEMPT_PHASES
from trioagent.records._effects import EFFECT_STATUSES
from trioagent.records._lifecycle import ENDINGS, PHASES, STATUSES

YES = {"yes": True, "no": False}


def table(first_heading):
    """Return the rows of the table whose first column has this heading, as lists of cells."""
    page = (ROOT / "docs/design/architecture.md").read_text()
    (rows,) = re.findall(rf"^\| {first_heading} \|.*\n\|-.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def names(cell):
    return set(re.findall(r"`(.+?)`", cell))


def name(cell):
    (only,) = names(cell)
    return only


def test_the_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (layers,) = [each["layers"] for each in contracts["contracts"] if each["type"] == "layers"]
    assert [names(row[0]) for row in table("Package")] == [
        set(re.findall(r"\w+", layer)) for layer in layers
    ]
    assert len(table("Contract")) == len(contracts["contracts"])


def test_the_statuses():
    rows = table("Status")
    assert {name(status): (group, names(then)) for status, group, _, then in rows} == STATUSES


def test_the_phases():
    assert {
        name(phase): (*(YES[flag] for flag in flags), names(then))
        for phase, _, *flags, then in table("Phase")
    } == PHASES


def test_the_endings():
    assert {
        name(ending): (name(status), YES[seals], names(overruled_by), names(heard))
        for ending, status, seals, overruled_by, heard in table("Ending")
    } == {
        kind.__name__: (
            status,
            seals,
            {overruled_by.__name__} if overruled_by else set(),
            {f'{type(heard).__name__}("{heard.message}")'} if heard else set(),
        )
        for kind, (status, seals, overruled_by, heard) in ENDINGS.items()
    }


def test_the_phases_of_an_attempt():
    rows = table("Attempt's phase")
    assert {name(phase): names(then) for phase, _, then in rows} == ATTEMPT_PHASES


def test_the_endings_of_an_attempt():
    assert {
        name(ending): (names(receipt), writes, names(overruled_by))
        for ending, _, receipt, writes, overruled_by in table("Attempt's ending")
    } == {
        kind: ({receipt} if receipt else {"cancelled", "pending"}, writes, overruled_by)
        for kind, (receipt, writes, overruled_by) in ATTEMPT_ENDINGS.items()
    }


def test_the_statuses_of_an_effect():
    rows = table("Effect's status")
    assert {name(status): names(then) for status, _, then in rows} == EFFECT_STATUSES


# A path in the docs starts in one of these folders.
STARTS = [ROOT, ROOT / "trioagent", ROOT / "bridge/trioagent_bridge", ROOT / "tests"]
# It is a Python file in a folder, a private module, a folder, or anything under a top folder.
PATH = re.compile(
    r"(?<![\w./-])"
    r"((?:[\w-]+/)+\w+\.py|_[a-z]\w*\.py|(?:\w+/)+(?=`)"
    r"|(?:tests|benchmarks|examples|bridge|docs)/[\w./-]*\w)"
)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_path_exists(page):
    paths = PATH.findall(page.read_text())
    assert [path for path in paths if not any((start / path).exists() for start in STARTS)] == []
