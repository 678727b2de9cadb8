"""This module has what a SQL store's threads know about the open store object that they serve."""

import attrs

from ...records._rows import RunRow
from .._disruptions import Disruptions
from .._kept_media import KeptMedia


@attrs.frozen
class Holder:
    """An open store object, as its threads see it. Trio's thread adds and drops the claims."""

    id: str
    claims: set[str]
    # It goes by `time.monotonic`. A thread tells it each time that it reads the store's clock.
    disruptions: Disruptions
    media: KeptMedia = attrs.Factory(KeptMedia)
    # By id, the rows of our own runs as they were last put, each after its text. An owner's next
    # write begins by reading that text back, and need not decode it if it is still the same.
    rows: dict[str, tuple[str, RunRow]] = attrs.Factory(dict)
