"""This module has the facts about a run's record that several of the server's parts need."""

from collections.abc import Container

from .. import RunRecord

LIVE = "queued", "running", "stopping"
FINAL = "completed", "aborted", "rolled_back"


def attempts_of(record: RunRecord, question_ids: Container[str]) -> dict[str, int]:
    """Return the attempt at which `record` shows each of these questions.

    Given with the answers, they make the store refuse one whose question has been asked again.
    """
    return {each.id: each.attempt for each in record.questions if each.id in question_ids}
