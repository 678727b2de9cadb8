"""The API reference is what the docstrings say today, and it has every public name."""

import re

import griffe
import pytest

from scripts.api_reference import FOLDER, PINNED, Reference, signature_of

LINE = re.compile(
    r"^(trioagent[a-z_.]*?)\.([A-Z]\w*|\w+(?![\w.]))(?:\.(\w+))?(?: takes (\w+)=)?", re.MULTILINE
)
# attrs makes an argument of each private field too. Only the runtime passes these.
FOR_THE_RUNTIME = {"is_secret", "max_chars", "shared", "trim", "typed_by"}


def committed():
    return {page.name: page.read_text(encoding="utf-8") for page in FOLDER.glob("*.md")}


@pytest.mark.slow
def test_the_pages_are_up_to_date():
    # This raises for a public name that has no docstring.
    fresh, old = Reference().pages(), committed()
    stale = sorted(name for name in {*fresh, *old} if fresh.get(name) != old.get(name))
    assert stale == [], "run `uv run --group dev python scripts/api_reference.py`, and commit"


def signature_in(definitions):
    """Return the reference's signature for `f`, in a module in which only `Open` is public."""
    source = f"class Open: ...\nclass Hidden: ...\n{definitions}"
    with griffe.temporary_visited_package("trioagent_x", {"__init__.py": source}) as module:
        return signature_of(module["f"], "f", {"trioagent_x.Open"}).splitlines()[1]


def test_private_aliases_and_constants_are_spelled_out():
    definitions = (
        "T = TypeVar('T')\nOne = Open | None\nSome = list[T] | One\nSIZE = 8\n"
        "def f(a: Some[str], b: T, size: int = SIZE) -> One: ..."
    )
    expected = "def f(a: list[str] | Open | None, b: T, size: int = 8) -> Open | None"
    assert signature_in(definitions) == expected


@pytest.mark.parametrize("rest", ["(a: Hidden)", "(a=Hidden())", "() -> list[Alias]"])
def test_a_private_class_in_a_signature_is_refused(rest):
    with pytest.raises(LookupError, match="Hidden is private"):
        signature_in(f"Alias = Hidden | None\ndef f{rest}: ...")


def test_every_pinned_name_member_and_argument_is_shown():
    pinned = PINNED.read_text()
    entries = {
        re.match(r"(?:class )?(\w+)", entry)[1]: entry
        for text in committed().values()
        for entry in text.split("\n## `")[1:]
    }
    words = {name: set(re.findall(r"\w+", entry)) for name, entry in entries.items()}
    # What a class inherits is shown in the entry of its base.
    for name, base in re.findall(r"(\w+) derives from \S+\.(\w+)", pinned):
        words[name] |= words[base]
    # The methods that it wraps link to those of `Runner` for their arguments.
    words["AsyncioRunner"] |= words["Runner"]
    missing = []
    for module, name, member, argument in LINE.findall(pinned):
        shown = {"", *words[name], *FOR_THE_RUNTIME}
        is_shown = {member, argument} <= shown or member.startswith("__")
        if not (is_shown and f"from `{module}`" in entries[name]):
            missing.append(f"{module}.{name} {member} {argument}")
    assert missing == []
