"""`Runner.sessions` on PostgreSQL, which the runner's own tests of it do not use."""

import pytest

from tests.runner import test_listing
from trioagent import PostgresStore


@pytest.mark.slow
async def test_sessions_are_found(cluster):
    for check in (
        test_listing.test_the_filters,
        test_listing.test_a_queued_message_does_not_hide_a_question,
    ):
        await check(PostgresStore(cluster.emptied_database()))
