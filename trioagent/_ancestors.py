"""Reading the runs that a run is nested in, for the command line and the server."""

from . import Runner, RunRecord


async def up_to_root(
    runner: Runner, record: RunRecord, *, until_app: str | None = None
) -> list[RunRecord]:
    """Return a run and those that it is nested in, up to the root or the first of `until_app`."""
    records = {record.id: record}
    # A parent in another store may have the same id as a run in this one, which makes a circle.
    while record.app != until_app and record.parent_id and record.parent_id not in records:
        record = await runner.get(record.parent_id)
        records[record.id] = record
    return list(records.values())
