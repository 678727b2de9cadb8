"""This module shows what nested runs are writing, as the progress of the calls that they run in."""

from ... import Event, ModelMessage, RunEnded, Runner, TextDelta, ToolUpdate

# Only the end of a text is sent, because each update takes the place of the last. To send the whole
# text each time would cost the square of its length.
_MOST_CHARACTERS = 1000


class NestedText:
    """The end of each reply that is being written under one run."""

    def __init__(self, runner: Runner, run_id: str) -> None:
        self._runner, self._run_id = runner, run_id
        self._calls: dict[str, str] = {}  # By nested run.
        self._texts: dict[str, dict[str, str]] = {}  # By nested run, and then by branch.

    async def take(self, event: Event) -> ToolUpdate | None:
        if isinstance(event, RunEnded):
            self._texts.pop(event.run_id, None)
        elif isinstance(event, ModelMessage):
            self._texts.get(event.run_id, {}).pop(event.branch, None)
        elif isinstance(event, TextDelta):
            texts = self._texts.setdefault(event.run_id, {})
            texts[event.branch] = (texts.get(event.branch, "") + event.text)[-_MOST_CHARACTERS:]
            return ToolUpdate(
                run_id=self._run_id,
                author=event.author,
                call_id=await self._call_above(event.run_id),
                name=event.author,
                value={"agent": event.author, "text": texts[event.branch]},
            )
        return None

    async def _call_above(self, run_id: str) -> str:
        if run_id not in self._calls:
            record = await self._runner.get(run_id)
            while record.parent_id not in (None, self._run_id):
                record = await self._runner.get(record.parent_id or "")
            self._calls[run_id] = record.parent_call_id or ""
        return self._calls[run_id]
