"""Telling a model why what it wrote does not fit a type."""

from ..records._values import describe_error

_MAX_PROBLEMS = 10


def explain_misfit(error: Exception) -> str:
    """Put the error of a failed validation in words for the model."""
    import pydantic

    if not isinstance(error, pydantic.ValidationError):  # It is from a validator of the user's.
        return describe_error(error)
    problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
    lines = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
    return "; ".join(line.removeprefix(": ") for line in lines)
