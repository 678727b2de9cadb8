"""Turning the values of numpy and pandas into lists, dicts and Python's own scalars.

Neither package is imported here. Whoever has one of their values has loaded them already.
"""

import sys
from typing import Any

from ._limits import MAX_VALUE_SIZE, MIB

# Python's times stop at microseconds, and numpy gives a finer one as a bare count.
_FINER_THAN_PYTHON = ("ns]", "ps]", "fs]", "as]")


def from_arrays(value: Any, what: str) -> Any:
    """Convert the outer layer of a numpy or pandas value, and return any other value as it is."""
    if (numpy := sys.modules.get("numpy")) is None:
        return value
    if isinstance(value, numpy.ndarray | numpy.generic):
        _check_size(value, what)
        return _from_numpy(value)
    if (pandas := sys.modules.get("pandas")) is None:
        return value
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if isinstance(value, pandas.DataFrame):
        _check_size(value, what)
        return _from_frame(value)
    if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        _check_size(value, what)
        if not isinstance(value, pandas.Series) or _only_counts(value.index):
            return _cells(value)
        pairs = list(zip(_cells(value.index), _cells(value), strict=True))
        return dict(pairs) if value.index.is_unique else pairs
    return value


def _from_numpy(value: Any) -> Any:
    kind = value.dtype
    if kind.names and value.ndim:
        return list(value)
    if kind.names:
        return {name: value[name] for name in kind.names}
    if kind.kind in "mM" and kind.name.endswith(_FINER_THAN_PYTHON):
        value = value.astype(f"{kind.kind}8[us]")
    elif kind.kind == "f" and kind.itemsize > 8:  # Python has no such float.
        value = value.astype(float)
    return value.tolist()


def _from_frame(frame: Any) -> Any:
    """Return a dict for each row. The index comes first in it, unless it only counts the rows."""
    names, columns = list(frame.columns), [_cells(column) for _, column in frame.items()]
    if not _only_counts(index := frame.index):
        for level in reversed(range(index.nlevels)):
            name, labels = index.names[level], _cells(index.get_level_values(level))
            if name is None:
                name = "index" if index.nlevels == 1 else f"level_{level}"
            if not (name in names and columns[names.index(name)] == labels):
                names, columns = [name, *names], [labels, *columns]
    rows = list(zip(*columns, strict=True))
    if len(set(names)) < len(names):  # A dict would keep only one column of each name.
        return {"columns": names, "data": rows}
    return [dict(zip(names, row, strict=True)) for row in rows]


def _cells(column: Any) -> list[Any]:
    """Return the values of a column, with None where pandas has NaN for a missing one."""
    return [None if isinstance(each, float) and each != each else each for each in column.tolist()]


def _only_counts(index: Any) -> bool:
    is_plain = index.names == [None] and (index.dtype.kind in "iu" or not len(index))
    return bool(is_plain and index.tolist() == list(range(len(index))))


def _check_size(value: Any, what: str) -> None:
    """Refuse an array that is sure to be over the limit, before a copy of it fills the memory."""
    if value.size > MAX_VALUE_SIZE // 2:
        raise ValueError(
            f"{what} holds {value.size:,} values, over the limit of {MAX_VALUE_SIZE // MIB} MiB of "
            "JSON: keep the data elsewhere and pass a reference to it"
        )
