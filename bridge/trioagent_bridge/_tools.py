"""Tools made from asyncio functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from trioagent import tool

from ._crossing import call_asyncio

if TYPE_CHECKING:
    from trioagent.tools._function import FunctionTool, Options

P = ParamSpec("P")
R = TypeVar("R")


@overload
def asyncio_tool(
    function: Callable[P, R], /, **options: "Unpack[Options]"
) -> "FunctionTool[P, R]": ...
@overload
def asyncio_tool(
    **options: "Unpack[Options]",
) -> "Callable[[Callable[P, R]], FunctionTool[P, R]]": ...
def asyncio_tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of an asyncio function, with the options of `tool`.

    The function and the cleanups that it adds run on the loop, each as under `call_asyncio`.
    """
    make = tool(via=call_asyncio, **options)
    return make if function is None else make(function)
