"""The booking, with a fault at every step. Run it with pytest, or as a program."""

from trip import EFFECTS, WISH, Services, book, make_agent

from trioagent import RunRecord
from trioagent.testing import Scenario, explore

TRIP = ["TP 533", "Alfama", 90000]


def build(tool=book, effects=EFFECTS) -> Scenario:
    services = Services()

    def check(record: RunRecord) -> None:
        standing = services.standing()
        for service in (services.airline, services.hotel, services.bank):
            assert len(service.created) <= 1, f"{service.name} was asked twice"
        assert standing in (TRIP, []), f"half a trip stands: {standing}"
        if record.status == "completed":
            assert bool(standing) == (record.text == "It is booked."), "the traveller was misled"

    return Scenario(make_agent(tool), WISH, check=check, effects=effects, deps=services)


def test_a_trip_is_booked_once_or_not_at_all() -> None:
    report = explore(build)
    print(report)
    assert report.every_step
    assert not report.caveats


if __name__ == "__main__":
    test_a_trip_is_booked_once_or_not_at_all()
