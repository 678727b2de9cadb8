"""A SQL store does not decode the row that an owner has just written, unless it has changed."""

from unittest import mock

from tests.support.basics import scripted
from trioagent import Runner, SQLiteStore
from trioagent.stores.sql import _transaction
from trioagent.testing import call


async def nothing(): ...


async def test_a_round_decodes_no_row_and_an_ended_run_leaves_none(tmp_path, monkeypatch):
    store = SQLiteStore(tmp_path / "runs.db")
    monkeypatch.setattr(SQLiteStore, "_poll_interval", float("inf"))  # A look may read a row.
    agent = scripted(*[call("nothing")] * 5, "done", tools=[nothing])
    async with Runner(agent, store=store, lease=1e6) as runner:
        decode = mock.Mock(wraps=_transaction.decode_row)
        monkeypatch.setattr(_transaction, "decode_row", decode)
        assert len((await runner.run("go")).receipts) == 5
        assert (decode.call_count, store._threads._holder.rows) == (0, {})
