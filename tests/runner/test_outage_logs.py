"""An outage is logged once for each thing that it harms, however long it lasts."""

import sqlite3

import pytest
import trio

from tests.runner.test_outages import Shop, impatient
from tests.support.basics import scripted
from trioagent import AgentTool, Runner, StoreError
from trioagent.testing import call


async def test_a_store_that_can_only_be_read_does_not_flood_the_log(tmp_path, caplog):
    def lock():
        db = sqlite3.connect(tmp_path / "runs.db", isolation_level=None)
        db.execute("BEGIN IMMEDIATE")
        return db.close

    shop = Shop(lock)
    agent = scripted(call("shop", request="go"), tools=[AgentTool(shop.agent)])
    async with Runner(agent, store=impatient(tmp_path / "runs.db"), lease=0.9) as runner:
        with pytest.raises(StoreError):
            await runner.run("go")
        await trio.sleep(1)
        shop.come_back()
    assert caplog.text.count("cannot keep up the leases") == 1
    assert "raised while it was stopping" not in caplog.text
