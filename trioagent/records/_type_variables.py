"""The type variables of the public generic classes. They mean nothing at run time.

Each is `Any` by default, so a bare `Agent` or `ToolContext` fits every other, and a program can
take up types one function at a time.
"""

from typing import Any

# Python's own has defaults only from 3.13.
from typing_extensions import TypeVar

# The deps that an agent or an effect needs. Where less is needed, more will do. Without the
# bound, pyright would take `ctx.deps` in a lambda for an `object`, where no type is named.
Deps = TypeVar("Deps", bound=Any, contravariant=True, default=Any)
# A runner has those of its agent. With the bound, pyright would not hold its `on_abort` to them.
RunnerDeps = TypeVar("RunnerDeps", contravariant=True, default=Any)
# The deps that a context holds.
HeldDeps = TypeVar("HeldDeps", covariant=True, default=Any)
# An agent's answer, as its `output_type` makes it.
Output = TypeVar("Output", covariant=True, default=Any)
