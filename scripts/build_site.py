"""Build the manual as a site with search, in `build/site/`. Any warning fails the build.

The pages are written to be read in the repository, so Zensical is given a copy that differs in two
ways. A link that leaves `docs/`, as to an example, leads to a page that shows that file. And the
navigation is made from the front page, so that the pages are listed in one place only.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
BUILD = ROOT / "build"
COPY = BUILD / "pages"
API_INDEX = DOCS / "reference/api/index.md"
# Code comes first, so that what only looks like a link inside it is passed over.
LINK = re.compile(r"^```.*?^```$|`[^`]*`|\]\((?!https?:)([^)#]+)", re.MULTILINE | re.DOTALL)
LEFT_OUT = {"__pycache__", "node_modules", "dist"}
SETTINGS = {
    "site_name": "trioagent",
    "docs_dir": COPY.name,
    "site_dir": "site",
    "theme": {
        # The theme's own fonts would be loaded from Google.
        "font": False,
        "features": ["content.code.copy", "navigation.footer", "search.highlight"],
        "palette": [
            {"media": "(prefers-color-scheme: light)", "scheme": "default"},
            {"media": "(prefers-color-scheme: dark)", "scheme": "slate"},
        ],
    },
    "markdown_extensions": [
        "tables",
        "pymdownx.highlight",
        "pymdownx.superfences",
        {"toc": {"permalink": True}},
    ],
    "validation": {"invalid_links": True, "invalid_link_anchors": True},
}


def target_of(link: str, page: Path) -> Path:
    folder = page if page.is_dir() else page.parent
    return Path(os.path.normpath(folder / link))


def place_of(path: Path) -> Path:
    """Return where in the copy the page for this file or folder is."""
    if path.is_relative_to(DOCS):
        return COPY / path.relative_to(DOCS)
    # Zensical passes over a name that begins with a dot, and takes a README for its folder's page.
    parts = [part.lstrip(".").lower() for part in path.relative_to(ROOT).parts]
    return COPY / "source" / f"{'/'.join(parts)}.md"


def show(path: Path) -> str:
    """Return a page that shows a file or a folder from outside the manual."""
    title = f"# `{path.relative_to(ROOT).as_posix()}`"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if each.name not in LEFT_OUT)
        body = "\n".join(f"- [`{name}`]({name})" for name in names if not name.startswith("."))
    else:
        try:
            text = path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            return f"{title}\n\nThis file is not text. You will find it in the repository.\n"
        if path.suffix == ".md":
            return text
        body = f"``````{path.suffix.lstrip('.') or 'text'}\n{text}\n``````"
    return f"{title}\n\n{body}\n"


def copy_page(path: Path, copied: set[Path]) -> None:
    """Put a page into the copy, together with whatever it links to outside the manual."""
    copied.add(path)
    place = place_of(path)

    def redirect(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        target = target_of(match[1], path)
        if not (target.exists() and target.is_relative_to(ROOT)):
            sys.exit(
                f"{path.relative_to(ROOT)} links to {match[1]}, which is not in the repository"
            )
        if target not in copied and not target.is_relative_to(DOCS):
            copy_page(target, copied)
        return f"]({Path(os.path.relpath(place_of(target), place.parent)).as_posix()}"

    if path.is_relative_to(DOCS):
        text = LINK.sub(redirect, path.read_text(encoding="utf-8"))
    else:
        text = (
            LINK.sub(redirect, show(path)) if path.is_dir() or path.suffix == ".md" else show(path)
        )
        # Whole source files would crowd the manual's own pages out of the search results.
        text = f"---\nsearch:\n  exclude: true\n---\n\n{text}"
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_text(text, encoding="utf-8")


def listed_in(text: str, page: Path) -> list[Any]:
    """Return an entry of the navigation for each item of a list that begins with a page's link."""
    entries: list[Any] = []
    for title, link in re.findall(r"^- \**\[(.+?)\]\(([^)#]+\.md)\)", text, re.MULTILINE):
        target = target_of(link, page)
        entry: Any = target.relative_to(DOCS).as_posix()
        if target == API_INDEX:
            entry = [{"All names": entry}, *listed_in(target.read_text(encoding="utf-8"), target)]
        entries.append({title.replace("`", ""): entry})
    return entries


def navigation() -> list[Any]:
    """Return a section for each heading of the front page, with the pages listed under it."""
    front = DOCS / "index.md"
    _, *sections = front.read_text(encoding="utf-8").split("\n## ")
    return [
        {"Contents": "index.md"},
        *({section.partition("\n")[0]: listed_in(section, front)} for section in sections),
    ]


def main() -> int:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(DOCS, COPY)
    copied: set[Path] = set()
    for page in DOCS.rglob("*.md"):
        copy_page(page, copied)
    # Zensical reads its settings as YAML, of which JSON is a part.
    settings = BUILD / "mkdocs.yml"
    settings.write_text(json.dumps({**SETTINGS, "nav": navigation()}), encoding="utf-8")
    build = ["zensical", "build", "--clean", "--strict", "--config-file", settings.name]
    return subprocess.call([sys.executable, "-m", *build], cwd=BUILD)


if __name__ == "__main__":
    sys.exit(main())
