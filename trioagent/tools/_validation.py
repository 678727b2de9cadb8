"""Telling a model why what it wrote does not fit a type."""

from collections.abc import Callable
from typing import TypeVar

from ..records._values import describe_error

T = TypeVar("T")
R = TypeVar("R")

_MAX_PROBLEMS = 10


def validated(validate: Callable[[T], R], value: T, misfit: type[Exception]) -> R:
    """Return `validate(value)`, or raise `misfit` with a message that is written for the model."""
    try:
        return validate(value)
    except Exception as error:
        import pydantic

        if not isinstance(error, pydantic.ValidationError):  # From a validator of the user's.
            raise misfit(describe_error(error)) from error
        problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
        lines = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
        raise misfit("; ".join(line.removeprefix(": ") for line in lines)) from None
