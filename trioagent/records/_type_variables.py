"""The type variables of the public generic classes. They mean nothing at run time.

Each is `Any` by default, so a bare `Agent` or `ToolContext` fits every other, and a program can
take up types one function at a time.
"""

from typing import Any

# Python's own has defaults only from 3.13.
from typing_extensions import TypeVar

# The deps that an agent or an effect needs. It is contravariant, because code that needs less can
# run with deps that have more. Without the bound, pyright would take `ctx.deps` for an `object` in
# a lambda that names no type.
Deps = TypeVar("Deps", bound=Any, contravariant=True, default=Any)
# The deps of a runner, which are those of its agent. This one has no bound, because pyright would
# then not check the runner's `on_abort` against them.
RunnerDeps = TypeVar("RunnerDeps", contravariant=True, default=Any)
# The deps that a context holds.
HeldDeps = TypeVar("HeldDeps", covariant=True, default=Any)
# An agent's answer, as its `output_type` makes it.
Output = TypeVar("Output", covariant=True, default=Any)
