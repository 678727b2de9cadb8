"""Checks promise 13, that a wait ends once and never early, in each commit.

The kit times each wait itself, from the commit that first stores it. It does not trust the stored
deadline. A nested run's wait has a copy in each run above it, and all must end the same way. The
audit checks that no run holds two ends of one wait.
"""

import math

from .... import Answer, Event, Question, Sleep, TimeUp, Withdrawn
from .._facts import ROOT, Facts, WaitFacts
from ._entries import Broken

# The runtime rounds a deadline up by about this much.
_ROUNDING = 1e-5
# A live run whose wait is due stores that within this many seconds.
_PROMPT = 1.0


def check_wait_event(facts: Facts, event: Event) -> Broken:
    """Check an event that begins or ends a wait, and note it."""
    if isinstance(event, Question | Sleep):
        yield from _check_start(facts, event)
    elif isinstance(event, Answer):
        yield from check_accepted(facts, event)
    elif isinstance(event, TimeUp):
        latest = [wait for (key, _), wait in facts.waits.items() if key == event.id]
        yield from _check_time_up(facts, latest[-1] if latest else None)
    elif isinstance(event, Withdrawn) and (wait := facts.waits.get((event.id, 0))):
        wait.end = "withdrawn"


def check_accepted(facts: Facts, answer: Answer) -> Broken:
    """Check an answer that the store has taken. It counts from then on, before it is an event."""
    wait = facts.waits.get((answer.id, answer.attempt))
    if wait is None or wait.end in ("answered", "withdrawn"):
        return
    if wait.end is not None or facts.store_time() > wait.ends_at + _ROUNDING + facts.slack:
        yield 13, f"{wait.name} had expired, and took an answer"
    wait.end = "answered"


def _check_start(facts: Facts, event: Question | Sleep) -> Broken:
    key = event.id, event.attempt
    wait = facts.waits.get(key)
    if wait is None or (wait.end == "withdrawn" and event.under is None):
        name = f"the question of {event.tool}" if isinstance(event, Question) else "a sleep"
        seconds = math.inf if event.timeout is None else event.timeout
        facts.waits[key] = WaitFacts(event, name, facts.store_time() + seconds)
    elif event.under is None and (event.timeout is not None or event.id != event.call_id):
        yield 13, f"{wait.name} was begun a second time"
    elif event.deadline != wait.began.deadline:
        yield 13, f"{wait.name} has another deadline in the run above"


def _check_time_up(facts: Facts, wait: WaitFacts | None) -> Broken:
    if wait is None or wait.end == "withdrawn":
        return
    late_by = facts.store_time() - wait.ends_at
    if wait.end == "answered":
        yield 13, f"{wait.name} was answered, and has expired too"
    elif wait.end is None and late_by < -facts.slack:
        yield 13, f"{wait.name} ended {-late_by:g} s early"
    elif wait.began.run_id == ROOT and late_by > _PROMPT + facts.slack and not facts.is_disturbed:
        yield 13, f"{wait.name} ended {late_by:g} s late, with no fault"
    wait.end = "time is up"
