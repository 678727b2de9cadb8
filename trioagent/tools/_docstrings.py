"""Splitting a docstring into what is said of each parameter, and all the rest.

docstring-parser reads the entries of parameters. It drops the sections and paragraphs that it does
not know, so it is given only those entries, and the rest stays as it was written.
"""

import inspect
import re

# Lines that are indented further than the first line of the match, with blank ones among them.
_INDENTED = r"(?:\n+(?P=indent)[ \t]+\S.*)"
_TITLES = "Args|Arguments|Parameters|Params|Attributes|Keyword Arg(?:ument)?s|Other Parameters"

_GOOGLE = re.compile(rf"^(?P<indent> *)(?:{_TITLES}): *(?P<entries>{_INDENTED}+)", re.MULTILINE)
# An entry is a line of names, with a type or an indented text. Any other line ends the section.
_NUMPY_ENTRY = r"\*{0,2}\w+(?:, *\w+)*(?: +:.*|(?::.*| *)(?=\n[ \t]))"
_NUMPY = re.compile(
    rf"^(?P<indent>)(?:{_TITLES}) *\n-{{3,}} *"
    rf"(?P<entries>(?:\n+{_NUMPY_ENTRY}$(?!\n---){_INDENTED}*)+)",
    re.MULTILINE,
)
# reST and Epydoc. Their entries may go on with no indent, up to a blank line or the next entry.
_FIELD = re.compile(
    r"^(?P<indent> *)(?P<entries>[:@](?:param|parameter|arg|argument|key|keyword|attribute|type) "
    rf"[^:\n]+:.*(?:{_INDENTED}|\n(?P=indent)[^\s:@].*)*)",
    re.MULTILINE,
)


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the description, and what is said of each parameter."""
    # Every style marks a section with a colon or a second line, and the parser is slow to load.
    if ":" not in docstring and "\n" not in docstring:
        return docstring.strip(), {}
    import docstring_parser
    from docstring_parser import DocstringStyle

    notes: dict[str, str] = {}

    def take(match: re.Match[str], text: str, style: DocstringStyle) -> str:
        """Note the entries of one section, and return what is to stay in its place."""
        try:
            entries = docstring_parser.parse(f"Title.\n\n{text}", style).params
        except docstring_parser.ParseError:
            return match[0]
        others = []
        for entry in entries:
            names = [name.strip(" *`") for name in entry.arg_name.split(",")]
            if not all(name.isidentifier() for name in names):  # Such as "filter.city".
                others.append(f"{entry.arg_name}: {entry.description}")
            elif entry.description:
                notes.update(dict.fromkeys(names, entry.description))
        return "\n".join(others)

    def field(match: re.Match[str]) -> str:
        text = "\n".join(line.removeprefix(match["indent"]) for line in match[0].splitlines())
        if text[1:].startswith("type "):  # The schema has the type.
            return ""
        return take(match, f":{text[1:]}", DocstringStyle.REST)

    rest = inspect.cleandoc(docstring)
    rest = _GOOGLE.sub(lambda m: take(m, f"Args:{m['entries']}", DocstringStyle.GOOGLE), rest)
    rest = _NUMPY.sub(
        lambda m: take(m, f"Parameters\n----------{m['entries']}", DocstringStyle.NUMPYDOC), rest
    )
    rest = _FIELD.sub(field, rest)
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), notes
