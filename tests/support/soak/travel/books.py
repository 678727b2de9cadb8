"""Judges a travel soak, by comparing what the service has booked with how each run has ended."""

import collections

from tests.support.soak.travel.agency import ITEMS, is_declined


def outcome_of(record):
    if record.status != "completed":
        return record.status
    return "declined" if is_declined(record.id) else "booked"


def check_books(records, bookings):
    """Return all that is wrong. Bookings go by their traveller, so a key that changed shows too."""
    by_run = collections.defaultdict(list)
    for booking in bookings:
        by_run[booking.traveller].append(booking)
    found = [text for record in records for text in _check_run(record, by_run.pop(record.id, []))]
    return found + [f"{run_id} has bookings, and is not in the store" for run_id in by_run]


def _check_run(record, bookings):
    for item, times in collections.Counter(booking.item for booking in bookings).items():
        if times > 1:
            yield f"the {item} of {record.id} was made {times} times"
    outcome = outcome_of(record)
    standing = {booking.item: booking.number for booking in bookings if booking.stands}
    if outcome not in ("booked", "declined", "aborted"):
        yield f"{record.id} is {outcome}: {record.error or record.reason}"
    elif outcome == "booked" and standing.keys() != set(ITEMS):
        yield f"{record.id} is booked, and has only {list(standing)}"
    elif outcome != "booked" and standing:
        yield f"{record.id} is {outcome}, and has left {list(standing)} standing"
    for each in record.effects:
        if each.status == "undo_due":
            tries = f"{each.undo_tries} tries, the next from {each.undo_at}: {each.undo_error}"
            yield f"{record.id} still has the undo of its {each.name} due, after {tries}"
    told = {each.name: each.result for each in record.effects if each.status == "done"}
    if told != standing:
        yield f"the record of {record.id} has {told} done, and the service has {standing}"
