"""Checks that a session's next run begins from exactly what the store says the session has.

That is the scenario's run, ended for good, or nothing at all if that run was rolled back. A call
without its result is not looked for here, because the observer checks every request for that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .... import Event, ModelMessage, ModelRequest
from .._facts import NEXT_RUN, ROOT, Facts, as_json, own_keys
from .._promises import OVER
from ._entries import Broken, shows_stored_history
from ._expected import messages_in, state_after


def check_history(facts: Facts, request: ModelRequest) -> Broken:
    """Check what the next run's model is shown of the run before it."""
    status, stored = facts.rows[ROOT].status, facts.events[ROOT]
    shown = [event for event in request.messages if event.run_id != NEXT_RUN]
    if status not in OVER:
        yield 4, f"the next run's model was asked while the run before it was {status}"
    elif status == "rolled_back":
        if shown:
            yield 4, "the next run's model was shown a run that is rolled back"
    elif not _is_whole_run(shown, stored):
        yield 5, "the next run's model was shown another history than the session has"


def check_state(facts: Facts, state: Mapping[str, Any]) -> Broken:
    """Check the state that the next run's tool is given."""
    old = facts.rows[ROOT]
    rolled_back = old.status == "rolled_back"
    # A Rollback does not undo the `app:` and `user:` keys.
    due = own_keys({} if rolled_back else state_after(facts.events[ROOT]))
    due |= facts.shared[old.app, None] | facts.shared[old.app, old.user]
    found = own_keys(state) | {k: v for k, v in state.items() if k.startswith(("app:", "user:"))}
    if as_json(found) != as_json(due):
        text = f"the next run's tool saw the state {found}, and that of the session is {due}"
        yield (4 if rolled_back else 5), text


def _is_whole_run(shown: Sequence[Event], stored: Sequence[Event]) -> bool:
    """Return whether `shown` is the conversation of an ended run, with nothing else in it."""
    if not all(event in stored or _stands_in(event, stored) for event in shown):
        return False
    # A reply that was cut off is kept if the model said nothing more in its branch.
    last_replies = {
        e.branch: e for e in stored if isinstance(e, ModelMessage) and not e.host
    }.values()
    required = messages_in("", stored)[:1] + [e for e in last_replies if e.interrupted and e.parts]
    whole = [e for e in shown if not (isinstance(e, ModelMessage) and e.interrupted)]
    has_required = {event.seq for event in required} <= {event.seq for event in shown}
    return has_required and shows_stored_history(whole, "", stored)


def _stands_in(shown: Event, stored: Sequence[Event]) -> bool:
    """Return whether `shown` is a stored message that has had something left out, and says so."""
    is_stored = any((type(e), e.seq) == (type(shown), shown.seq) for e in stored)
    return is_stored and "left out" in repr([shown, getattr(shown, "parts", ())]).lower()
