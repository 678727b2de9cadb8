"""Everything private that the project uses of ADK is named in one file, to check at an upgrade.

This is a test and not an import contract, because import-linter sees a foreign package as one
module, and does not see the names that are imported.
"""

import ast
import re
from pathlib import Path

import pytest

import trioagent
import trioagent_bridge

BRIDGE = Path(trioagent_bridge.__file__).parent
THE_FILE = BRIDGE / "adk" / "_private_api.py"
OF_NAMEDTUPLE = {"_asdict", "_replace"}


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def nodes_under(*folders):
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        if path != THE_FILE:
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def private_imports(node):
    """Return the dotted names under `google` that a statement imports, if they are private."""
    match node:
        case ast.Import():
            names = [alias.name for alias in node.names]
        case ast.ImportFrom(level=0):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        case ast.Constant(value=str()):  # It may be given to `import_module`.
            names = [node.value]
        case _:
            names = []
    return [name for name in names if re.fullmatch(r"google(\.\w+)*\._[a-zA-Z][\w.]*", name)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from google.adk.tools._node_tool import NodeTool", True),
        ("from google.adk.tools import _node_tool", True),
        ("import google.adk.tools._node_tool as nodes", True),
        ("def late():\n    from google.adk.agents.llm_agent import _convert as convert", True),
        ("importlib.import_module('google.adk.tools._node_tool')", True),
        ("from google.adk.tools.base_tool import BaseTool", False),
        ("from ._private_api import NodeTool", False),
    ],
)
def test_a_private_import_is_recognised(source, expected):
    assert any(map(private_imports, ast.walk(ast.parse(source)))) == expected


@pytest.mark.slow
def test_no_other_file_imports_a_private_name():
    found = [
        f"{path}:{node.lineno} imports {name}"
        for path, node in nodes_under(BRIDGE, Path(trioagent.__file__).parent)
        for name in private_imports(node)
    ]
    assert not found, f"Import these in {THE_FILE.name}, and say why:\n" + "\n".join(found)


def test_the_private_attributes_that_are_used_are_listed():
    used, ours = set(), set(OF_NAMEDTUPLE)
    for _, node in nodes_under(BRIDGE / "adk"):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                ours.add(node.attr)
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.AsyncFunctionDef(name=name):
                ours.add(name)
            case ast.FunctionDef(name=name):
                ours.add(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if is_private(name):
                used.add(name)
    listed = set(re.findall(r"\w+", ast.get_docstring(ast.parse(THE_FILE.read_bytes()))))
    assert "_get_declaration" in used - ours
    assert not used - ours - listed, f"List these in the docstring of {THE_FILE.name}."
