"""Telling a person what happens in a run, one speaker at a time."""

from .. import (
    Agent,
    BaseAgent,
    Correction,
    Event,
    ModelMessage,
    RunRecord,
    Summary,
    TextDelta,
    ToolReport,
    ToolResult,
    ToolUpdate,
)
from .._json import to_json
from ._console import Console
from ._text import as_line, as_text, brief, call_of, has_ended, result_of


class Narrator:
    """While one branch is in the middle of a message, the events of the others are held back."""

    def __init__(self, console: Console, agent: BaseAgent | None) -> None:
        self._console = console
        self._alone = isinstance(agent, Agent) and not agent.sub_agents
        self._speaking: str | None = None
        self._held: list[Event] = []
        self._said: set[str] = set()

    def show(self, event: Event) -> None:
        if self._speaking in (None, event.branch):
            self._tell(event)
            self._catch_up()
        else:
            self._held.append(event)

    def finish(self, record: RunRecord) -> None:
        """Show what is still held, and the answer if no message has had it."""
        while self._speaking is not None:
            self._end_message()
            self._catch_up()
        if record.status == "completed" and not _paragraphs(record.text) <= self._said:
            self._console.out.write(self._label(record.agent) + as_text(record.text))
        self._console.out.end_line()

    def _catch_up(self) -> None:
        while self._held and self._speaking is None:
            events, self._held = self._held, []
            for event in events:
                if event.branch == self._speaking or (self._speaking is None and not self._held):
                    self._tell(event)
                else:
                    self._held.append(event)

    def _tell(self, event: Event) -> None:
        match event:
            case TextDelta():
                label = self._label(event.author) if self._speaking is None else ""
                self._speaking = event.branch
                self._console.out.write(label + as_text(event.text))
            case ModelMessage():
                self._end_message()
                self._said |= _paragraphs(event.text)
                for call in event.calls:
                    self._note(event, f"-> {call_of(call)}")
            case ToolResult():
                self._note(event, f"<- {event.name}: {result_of(event)}")
            case ToolReport() if has_ended(event):
                self._note(event, f"<- {event.name}: {result_of(event)}")
            case ToolUpdate():
                self._note(event, f".. {event.name}: {brief(to_json(event.value))}")
            case Correction():
                self._note(event, f"!! {brief(event.text)}")
            case Summary():
                self._note(event, f".. {event.replaces} earlier messages are now a summary")

    def _end_message(self) -> None:
        self._speaking = None
        self._console.out.end_line()

    def _note(self, event: Event, line: str) -> None:
        self._console.note(self._label(event.author) + line)

    def _label(self, author: str) -> str:
        return "" if self._alone else f"[{as_line(author)}] "


def _paragraphs(text: str) -> set[str]:
    """The answer of a `Parallel` is made of its branches' messages, with blank lines between."""
    return {paragraph.strip() for paragraph in text.split("\n\n")} - {""}
