"""This module finds what can be left out of a request that the server has turned down.

Only what the user never asked for is given up: the request for encrypted reasoning, the format of a
typed answer, and the whole form of earlier replies. The server refuses an earlier reply's encrypted
reasoning once the key belongs to another organisation, and the reply's code once its container has
expired. Either would otherwise fail every later turn of the session.
"""

import re
from collections.abc import Collection

from ..models.wire._failures import Failure
from ..records._errors import ContextOverflow
from ..records._request import ModelRequest
from ._body import ENCRYPTED_REASONING, format_key
from ._input import Input

_NO_ENCRYPTION = r"encrypted content is not supported|reasoning\.encrypted_content|['\"`]include\b"
_NO_FORMAT = r"text\.format|response_format|json_schema"
_STALE = (
    "encrypted.content|decrypt|not persisted|item with id|without its required|duplicate item"
    "|container.{0,80}(expired|not found)"
)


def to_give_up(failure: Failure, request: ModelRequest, sent: Input) -> Collection[str]:
    """Return the keys of what the failure blames, as `to_body` and `to_input` know them."""
    if failure.status not in (400, 404, 422) or failure.kind is ContextOverflow:
        return ()
    complaint = failure.complaint
    said = " ".join([*complaint.labels, complaint.param, failure.detail[:4000]]).lower()
    if complaint.param.startswith("include") or re.search(_NO_ENCRYPTION, said):
        return [ENCRYPTED_REASONING]
    if request.output_schema is not None and re.search(_NO_FORMAT, said):
        return [format_key(request)]
    named = [int(index) for index in re.findall(r"input[\[.]([0-9]{1,9})", said)]
    if re.search(_STALE, said) or any(
        "id" in item for i in named for item in sent.items[i : i + 1]
    ):
        # All replies go in the plain form, because the server names only one item at a time, and a
        # request for each could take minutes.
        return sent.replayed
    return ()
