"""Write the API reference in `docs/reference/api/` from the docstrings.

The pages are plain Markdown and are committed, so that they read in the repository as well as on
the site. `tests/public_api.txt` says which names are public. Griffe reads them from the source and
imports nothing, so the pages come out the same on every version of Python.

A signature on these pages has no name that a reader cannot look up. A private alias or constant is
replaced by its definition, and any other private name is an error.
"""

import re
import textwrap
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import griffe
from griffe import ParameterKind

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs/reference/api"
PINNED = ROOT / "tests/public_api.txt"
NOTICE = "<!-- scripts/api_reference.py writes this page. To change it, change the docstrings. -->"
CODE_WIDTH = 80
PROSE_WIDTH = 100
STARS: dict[object, str] = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}


class Page(NamedTuple):
    """A page of the reference, which shows the names from its `sources` in that order.

    A source is a package or a module. If several hold a name, the innermost counts.
    """

    file: str
    title: str
    guide: str
    sources: str


PAGES = [
    Page("agents", "Agents", "guides/composing", "agents runner._agent_tool"),
    Page(
        "runner",
        "The runner",
        "tutorial",
        "runner._runner runner records._linger agents._abort_context",
    ),
    Page("tools", "Tools", "guides/tools", "tools._function tools._tool tools records._questions"),
    Page("contexts", "Contexts", "guides/tools", "tools._context"),
    Page("effects", "Effects", "guides/effects", "tools._effect records._effects"),
    Page(
        "stopping",
        "Reasons and scopes",
        "guides/stopping",
        "stopping._reasons stopping._scope stopping",
    ),
    Page("records", "Records", "guides/sessions", "records._record records"),
    Page("events", "Events", "guides/streams", "records._events records._state"),
    Page("parts", "Parts of messages", "guides/media", "records._parts"),
    Page(
        "models",
        "Models",
        "guides/models",
        "models.openai_chat anthropic openai records._settings models records._request",
    ),
    Page("stores", "Stores", "guides/stores", "stores"),
    Page("errors", "Errors", "", "records._errors"),
    Page("testing", "Testing", "guides/races", "testing"),
    Page("mcp", "MCP", "guides/mcp", "mcp"),
    Page("tracing", "Tracing", "guides/tracing", "otel"),
    Page("server", "Serving", "reference/server", "server trioagent_bridge.server"),
    Page("asyncio", "The bridge to asyncio", "guides/asyncio", "trioagent_bridge"),
    Page("adk", "The bridge to ADK", "guides/adk", "trioagent_bridge.adk"),
    Page("temporal", "The bridge to Temporal", "guides/temporal", "trioagent_bridge.temporal"),
]
SOURCES = {source: page for page in PAGES for source in page.sources.split()}
# A reader would not look for these beside the events, in whose file they are.
MOVED = {"Session": "records", "Status": "records", "Usage": "records"}
# Private names that are shown as the public one that a user has in their place. The three type
# variables for deps differ only in what they tell a type checker about subclasses.
SHOWN_AS = {
    "Tracer": "Tracing",
    "DetachableSessionService": "BaseSessionService",
    "HeldDeps": "Deps",
    "RunnerDeps": "Deps",
}

INTRODUCTION = """\
These pages describe every public name. Import a name from the module that its entry gives. All
other modules are private, and may change.

Times are in seconds. Later versions may add events, statuses, receipts and error codes, so give
each `match` on them a default case. The [terms](../terms.md) and the [limits](../limits.md) have
pages of their own.

In a signature, `Deps` is the [type](../../guides/typing.md) of your deps, and `Output` is that of
an agent's answer. `T`, `Ts`, `F`, `P` and `R` are type variables too. A default is shown as `...`
if it is long, or if the option is passed on to a class or a function that has its own default."""


class Export(NamedTuple):
    """A public name: where it is imported from, what it is, and which members are public."""

    module: str
    source: Any
    members: set[str]
    is_made_by_users: bool

    @property
    def heading(self) -> str:
        # The word "class" keeps the anchors of `Tool` and `tool` apart.
        if self.source.is_class:
            return f"class {self.source.name}"
        return f"{self.source.name}()" if self.source.is_function else str(self.source.name)

    @property
    def origin(self) -> str:
        """The one of `SOURCES` that the name counts under."""
        path = self.source.path.removeprefix("trioagent.")
        fitting = [source for source in SOURCES if path.startswith(f"{source}.")]
        if not fitting:
            raise LookupError(f"{self.source.path} belongs on no page: add its module to PAGES")
        return MOVED.get(self.source.name) or max(fitting, key=len)

    @property
    def page(self) -> Page:
        return SOURCES[self.origin]

    @property
    def place(self) -> tuple[int, str, int]:
        return list(SOURCES).index(self.origin), self.source.module.path, self.source.lineno


def read_exports() -> dict[str, Export]:
    """Return the public names, in the order in which the pages show them."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "bridge"], allow_inspection=False)
    loader.load("trioagent")
    loader.load("trioagent_bridge")
    pinned = PINNED.read_text(encoding="utf-8")
    paths = re.findall(r"^(trioagent[\w.]*)", pinned, re.MULTILINE)
    exports = {}
    for path in sorted(set(paths)):
        module, _, name = path.rpartition(".")
        if not loader.modules_collection[module].is_module:
            continue
        source = loader.modules_collection[path].final_target
        members = {each.rpartition(".")[2] for each in paths if each.startswith(f"{path}.")}
        # A class that users are only handed has no pinned constructor, and nor have its bases.
        bases = re.findall(rf"^{path} derives from (\S+)", pinned, re.MULTILINE)
        is_made = any(f"\n{each}(" in pinned for each in (path, *bases))
        exports[name] = Export(module, source, members, is_made)
    return dict(sorted(exports.items(), key=lambda item: item[1].place))


def is_attrs(cls: Any) -> bool:
    return any(each.callable_path.startswith("attrs.") for each in cls.decorators)


def keywords_of(call: Any) -> dict[str, Any]:
    arguments = call.arguments if isinstance(call, griffe.ExprCall) else ()
    return {each.name: each.value for each in arguments if isinstance(each, griffe.ExprKeyword)}


def fields_of(cls: Any) -> Iterator[griffe.Parameter]:
    """Yield the parameters that attrs makes of the public fields of this one class."""
    options = {k: v for each in cls.decorators for k, v in keywords_of(each.value).items()}
    for name, field in cls.members.items():
        if name.startswith("_") or field.is_alias or not field.is_attribute:
            continue
        if "property" in field.labels or "instance-attribute" not in field.labels:
            continue
        default, given = field.value, {}
        if str(default).startswith("attrs.field("):
            given = keywords_of(default)
            default = f"{given['factory']}()" if "factory" in given else given.get("default")
        if given.get("init") != "False":
            is_keyword = given.get("kw_only", options.get("kw_only")) == "True"
            kind = ParameterKind.keyword_only if is_keyword else ParameterKind.positional_or_keyword
            # A converter takes more than the field's annotation says.
            hint = None if "converter" in given else field.annotation
            yield griffe.Parameter(name, annotation=hint, kind=kind, default=default)


def definition_of(name: Any) -> Any:
    """Return what `Name` or `Name[...]` refers to, or None if that is not in this project."""
    if isinstance(name, griffe.ExprSubscript):
        return definition_of(name.left)
    if not name.canonical_path.startswith("trioagent"):
        return None
    found = name.parent.modules_collection[name.canonical_path]
    return found.final_target if found.is_alias else found


def lineage_of(cls: Any) -> list[Any]:
    """Return a class and its bases in this project, nearest first."""
    lineage = [cls]
    for base in cls.bases:
        if (found := definition_of(base)) is not None:
            # A base that only type checkers see is, at run time, another name for the real one.
            lineage += lineage_of(definition_of(found.value) if found.is_attribute else found)
    return lineage


def parameters_of(function: Any) -> list[griffe.Parameter]:
    """Return what a caller passes, with each key of an unpacked `TypedDict` as a keyword."""
    parameters = []
    for each in function.parameters:
        if str(each.annotation).startswith("Unpack["):
            for cls in reversed(lineage_of(definition_of(each.annotation.slice))):
                parameters += [
                    griffe.Parameter(
                        name,
                        annotation=key.annotation,
                        kind=ParameterKind.keyword_only,
                        default="...",
                    )
                    for name, key in cls.members.items()
                ]
        elif each.name not in ("self", "cls"):
            parameters.append(each)
    return parameters


def spelled_out(expression: Any, public: Container[str], argument: str = "") -> str:
    """Return an annotation or a default, with each private alias or constant in it defined.

    `public` has the paths of the public names. Inside a generic alias, `argument` is what that
    alias was given for its one type variable.
    """
    if not isinstance(expression, griffe.Expr):
        return str(expression)
    if isinstance(expression, griffe.ExprSubscript):
        inside = spelled_out(expression.slice, public, argument)
        found = definition_of(expression)
        if found is not None and found.is_attribute:
            return spelled_out(found.value, public, inside)
        return f"{spelled_out(expression.left, public)}[{inside}]"
    if not isinstance(expression, griffe.ExprName):
        return "".join(spelled_out(each, public, argument) for each in expression)
    found = definition_of(expression)
    if found is None or found.path in public:
        return expression.name
    if found.is_attribute and not str(found.value).startswith(("TypeVar", "ParamSpec")):
        return spelled_out(found.value, public, argument)
    if found.is_attribute:
        return argument or SHOWN_AS.get(expression.name, expression.name)
    if expression.name in SHOWN_AS:
        return SHOWN_AS[expression.name]
    raise LookupError(f"{found.path} is private but is in a signature: use a public name there")


def signature(
    start: str, parameters: list[griffe.Parameter], public: Container[str], end: str = ""
) -> str:
    """Return a signature as Python writes it, on one line if it fits."""
    words: list[str] = []
    for each, following in zip(parameters, [*parameters[1:], None], strict=False):
        stars = STARS.get(each.kind, "")
        if each.kind is ParameterKind.keyword_only and not any(w[0] == "*" for w in words):
            words.append("*")
        hint = f": {spelled_out(each.annotation, public)}" if each.annotation else ""
        value = spelled_out(each.default or "", public)
        value = "..." if len(value) > CODE_WIDTH else value
        default = f"{' = ' if hint else '='}{value}" if value and not stars else ""
        words.append(f"{stars}{each.name}{hint}{default}")
        if each.kind is ParameterKind.positional_only and (
            following is None or following.kind is not each.kind
        ):
            words.append("/")
    line = f"{start}({', '.join(words)}){end}"
    if len(line) > CODE_WIDTH and words:
        line = "".join([f"{start}(\n", *(f"    {word},\n" for word in words), f"){end}"])
    return f"```py\n{line}\n```"


def signature_of(function: Any, name: str, public: Container[str]) -> str:
    decorators = [each.callable_path.rpartition(".")[2] for each in function.decorators]
    start = "async def" if "async" in function.labels else "def"
    if "asynccontextmanager" in decorators:
        return signature(f"async with {name}", parameters_of(function), public)
    if "contextmanager" in decorators:
        return signature(f"with {name}", parameters_of(function), public)
    shown = [f"@{each}\n" for each in decorators if each in ("abstractmethod", "classmethod")]
    end = f" -> {spelled_out(function.returns, public)}" if function.returns else ""
    return signature(f"{''.join(shown)}{start} {name}", parameters_of(function), public, end)


def description_of(attribute: Any) -> str | None:
    # `AsyncioRunner` makes most of its methods by wrapping those of `Runner`.
    if wrapped := re.fullmatch(r"\w+\((Runner\.\w+)\)", str(attribute.value)):
        return f"A method that does what `{wrapped[1]}` does, for asyncio code."
    return attribute.docstring.value if attribute.docstring else None


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def bullet(text: str) -> str:
    return textwrap.fill(
        f"- {text}",
        PROSE_WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


class Reference:
    """Turns the public names into pages, on which each links to the others that it mentions."""

    def __init__(self) -> None:
        self.exports = read_exports()
        self.public = {export.source.path for export in self.exports.values()}
        self.addresses: dict[str, str] = {}
        for name, export in self.exports.items():
            self.addresses[name] = f"{export.page.file}.md#{anchor(export.heading)}"
            for member in self.members_of(export) if export.source.is_class else ():
                path = f"{name}.{member.name}"
                heading = path if member.is_function else export.heading
                self.addresses[path] = f"{export.page.file}.md#{anchor(heading)}"

    def pages(self) -> dict[str, str]:
        """Return the text of each page by its file's name."""
        blocks = {f"{page.file}.md": list(self.page(page)) for page in PAGES}
        blocks["index.md"] = list(self.index())
        return {file: "\n\n".join(filter(None, each)) + "\n" for file, each in blocks.items()}

    def on_page(self, page: Page) -> dict[str, Export]:
        return {name: export for name, export in self.exports.items() if export.page == page}

    def link(self, name: str) -> str:
        return f"[`{name}`]({self.addresses[name]})"

    def index(self) -> Iterator[str]:
        yield from ("# API reference", NOTICE, INTRODUCTION, "## Names by subject")
        yield "\n".join(
            bullet(
                f"**[{page.title}]({page.file}.md)**: "
                + ", ".join(map(self.link, sorted(self.on_page(page), key=str.swapcase)))
            )
            for page in PAGES
        )

    def page(self, page: Page) -> Iterator[str]:
        yield from (f"# {page.title}", NOTICE)
        guide = f" To see these names in use, read [the guide](../../{page.guide}.md)."
        yield f"This page is part of the [API reference](index.md).{guide * bool(page.guide)}"
        for name, export in self.on_page(page).items():
            yield f"## `{export.heading}`"
            if export.source.is_class:
                yield from self.describe_class(export)
                continue
            yield f"Import it from `{export.module}`."
            if export.source.is_function:
                yield signature_of(export.source, name, self.public)
            yield from self.describe(export.source, name)

    def own_classes(self, cls: Any) -> list[Any]:
        """Return a class and those private bases of it that no public base accounts for."""
        lineage = lineage_of(cls)
        public = [each for each in lineage[1:] if each.name in self.exports]
        covered = {above.path for base in public for above in lineage_of(base)}
        return [each for each in lineage if each.path not in covered]

    def members_of(self, export: Export) -> list[Any]:
        members: dict[str, Any] = {}
        for cls in reversed(self.own_classes(export.source)):
            members |= {name: each for name, each in cls.members.items() if name in export.members}
        # The class's docstring says how to enter, call or iterate over it. A method with no
        # docstring overrides one that has been described in a base.
        return [
            each
            for name, each in members.items()
            if not name.startswith("_") and (each.docstring or not each.is_function)
        ]

    def constructor_of(self, export: Export) -> list[griffe.Parameter]:
        lineage = lineage_of(export.source)
        for cls in lineage:
            if "__init__" in cls.members:
                return parameters_of(cls["__init__"])
            if is_attrs(cls):
                break
        fields = [
            field
            for cls in reversed(lineage)
            # The nine fields that all events share would bury the few that each one has.
            if is_attrs(cls) and (cls is export.source or cls.name not in ("Event", "StateEvent"))
            for field in fields_of(cls)
        ]
        fields.sort(key=lambda field: field.kind is ParameterKind.keyword_only)
        if any(cls.name == "Event" for cls in lineage[1:]):
            fields.append(griffe.Parameter("inherited", kind=ParameterKind.var_keyword))
        return fields

    def describe_class(self, export: Export) -> Iterator[str]:
        cls = export.source
        lineage = lineage_of(cls)
        bases = [self.link(each.name) for each in lineage[1:] if each.name in self.exports][:1]
        derives = "".join(f" It derives from {base}." for base in bases)
        yield f"Import it from `{export.module}`.{derives}"
        is_error = lineage[-1].name == "TrioAgentError" and "__init__" not in cls.members
        parameters = self.constructor_of(export) if export.is_made_by_users else []
        if export.is_made_by_users and not is_error:
            yield signature(f"class {cls.name}", parameters, self.public)
        members = self.members_of(export)
        attributes = {each.name: each for each in members if not each.is_function}
        # The signature, or the entry of a base, has shown these already.
        shown = {each.name for each in parameters} | {
            name for base in lineage[1:] if base.name in self.exports for name in base.members
        }
        attributes = {
            name: each for name, each in attributes.items() if each.docstring or name not in shown
        }
        yield from self.describe(cls, cls.name, attributes)
        for method in members:
            if method.is_function:
                yield f"### `{cls.name}.{method.name}()`"
                yield signature_of(method, method.name, self.public)
                yield from self.describe(method, cls.name)

    def describe(self, source: Any, owner: str, attributes: Any = None) -> Iterator[str]:
        """Yield a docstring as Markdown, and then the `attributes` with what is said of each."""
        if not source.docstring:
            raise LookupError(f"{source.path} is public, so give it a docstring")
        attributes = attributes or {}
        said = {name: description_of(each) for name, each in attributes.items()}
        for section in source.docstring.parse("google", warnings=False):
            if section.kind.value == "text":
                yield self.linked(section.value, owner)
            elif section.kind.value == "parameters":
                yield "Arguments:"
                yield "\n".join(
                    self.item(each.name, each.description, owner) for each in section.value
                )
            elif section.kind.value == "attributes":
                said |= {each.name: each.description for each in section.value}
            else:
                raise LookupError(f"write the {section.kind.value} of {source.path} as prose")
        if said:
            yield "Attributes:"
            hints = {name: each.annotation for name, each in attributes.items() if each.annotation}
            yield "\n".join(
                self.item(name, text, owner, hints.get(name)) for name, text in said.items()
            )

    def item(self, name: str, text: str | None, owner: str, hint: Any = None) -> str:
        label = f"**`{name}`**" + (f" (`{spelled_out(hint, self.public)}`)" if hint else "")
        return bullet(f"{label}: {self.linked(' '.join(text.split()), owner)}" if text else label)

    def linked(self, text: str, owner: str) -> str:
        """Link the first mention of each other public name, outside blocks of code."""
        seen = {owner}

        def replace(match: re.Match[str]) -> str:
            name = match[1]
            # A short name in lower case, such as `tool` or `call`, is as often an argument's.
            if name not in self.addresses or name in seen or (name.islower() and "_" not in name):
                return match[0]
            seen.add(name)
            return self.link(name)

        return re.sub(r"```.*?```|`([^`]+)`", replace, text, flags=re.DOTALL)


if __name__ == "__main__":
    pages = Reference().pages()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, text in pages.items():
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
