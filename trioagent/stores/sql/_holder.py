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
    # This goes by `time.monotonic`. The threads report each reading of the store's clock to it.
    disruptions: Disruptions
    media: KeptMedia = attrs.Factory(KeptMedia)
    # For each run that is owned here, the text and the row that were last written. An owner's next
    # write begins by reading that text back, and need not decode it if it is still the same.
    rows: dict[str, tuple[str, RunRow]] = attrs.Factory(dict)
