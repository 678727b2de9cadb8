"""The desk, with a fault at every step. Run it with pytest, or as a program."""

import order_book
import trio
from desk import COMPLAINT, Bank, flag_for_review, make_desk

from trioagent import RunRecord, Session
from trioagent.testing import Scenario, explore


async def find_order(number: str) -> dict:
    """Stands in for the MCP server, as a process cannot run on the mock clock."""
    await trio.sleep(0.2)
    return order_book.find_order(number)


def build(approve: bool = True, make_bank: type[Bank] = Bank) -> Scenario:
    bank, asked = make_bank(), []

    def supervisor(question) -> bool:
        asked.append(question)
        return approve

    def check(record: RunRecord, session: Session) -> None:
        paid = list(bank.refunds.values())
        assert paid in ([], [4900]), "refunded twice"
        assert not paid or (asked and approve), "refunded without approval"
        if record.status == "completed":
            assert bool(paid) == approve == ("refunded" in session.state)
        elif record.status == "aborted" and paid:
            assert "refunded" in session.state or session.state["review"], "paid with no trace"

    desk = make_desk(find_order)
    return Scenario(
        desk, COMPLAINT, check=check, answer=supervisor, deps=bank, on_abort=flag_for_review
    )


def test_an_approved_refund_is_paid_once() -> None:
    print(explore(build))


def test_a_declined_refund_is_never_paid() -> None:
    print(explore(lambda: build(approve=False)))


if __name__ == "__main__":
    test_an_approved_refund_is_paid_once()
    test_a_declined_refund_is_never_paid()
