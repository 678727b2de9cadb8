"""This module prints a live run's events for a person to read."""

from .. import (
    Agent,
    BaseAgent,
    Correction,
    EffectNotice,
    Event,
    ModelMessage,
    Note,
    Question,
    RunRecord,
    Sleep,
    Summary,
    TextDelta,
    ToolReport,
    ToolResult,
    ToolUpdate,
)
from .._json import to_json
from ._console import Console
from ._replies import ending_of, sources_of
from ._text import as_line, as_text, brief, call_of, has_ended, result_of, time_of


class EventPrinter:
    """A printer of one run's events, which never mixes the text of parallel branches.

    While one branch is in the middle of a message, the events of the others are held back.
    """

    def __init__(self, console: Console, agent: BaseAgent | None) -> None:
        self._console = console
        self._single_agent = isinstance(agent, Agent) and not agent.sub_agents
        self._streaming_branch: str | None = None
        # Whether a `Note` has come in that branch, which may mean that its message is over. A
        # graph's node may stream a text and never give it whole, and must not hold up the other
        # nodes.
        self._may_be_over = False
        self._held: list[Event] = []
        self._said: set[str] = set()
        # For each host, this has the latest text of its guest. A call also passes that text on as
        # an update, which is not printed a second time.
        self._latest_texts: dict[str | None, str] = {}

    def show(self, event: Event) -> None:
        if self._streaming_branch in (None, event.branch):
            self._tell(event)
            self._catch_up()
        else:
            self._held.append(event)
            if self._may_be_over:
                self._end_message()
                self._catch_up()

    def finish(self, record: RunRecord) -> None:
        """Print what is still held back, and the run's answer if no message has shown it."""
        while self._streaming_branch is not None:
            self._end_message()
            self._catch_up()
        if record.status == "completed" and not _paragraphs(record.text) <= self._said:
            self._console.out.write(self._label(record.agent) + as_text(record.text))
        self._console.out.end_line()

    def _catch_up(self) -> None:
        while self._held and self._streaming_branch is None:
            events, self._held = self._held, []
            for event in events:
                if event.branch == self._streaming_branch or (
                    self._streaming_branch is None and not self._held
                ):
                    self._tell(event)
                else:
                    self._held.append(event)

    def _tell(self, event: Event) -> None:
        match event:
            case TextDelta():
                label = self._label_of(event) if self._streaming_branch is None else ""
                self._streaming_branch = event.branch
                self._console.out.write(label + as_text(event.text))
            case ModelMessage():
                self._end_message()
                self._said |= _paragraphs(event.text)
                self._latest_texts[event.host] = event.text
                if ending := ending_of(event):
                    self._note(event, f"!! {ending}")
                for source in sources_of(event):
                    self._note(event, f".. {source}")
                for call in event.calls:
                    self._note(event, f"-> {call_of(call)}")
            case Note() if event.branch == self._streaming_branch:
                self._may_be_over = True
            case ToolResult():
                self._note(event, f"<- {event.name}: {result_of(event)}")
            case ToolReport() if has_ended(event):
                self._note(event, f"<- {event.name}: {result_of(event)}")
            case ToolUpdate(value=str(text)) if text == self._latest_texts.get(event.call_id):
                pass
            case ToolUpdate():
                self._note(event, f".. {event.name}: {brief(to_json(event.value))}")
            case Sleep(deadline=float(deadline)):
                self._note(event, f".. sleeps until {time_of(deadline)}")
            case Question() if event.id != event.call_id:
                # Its run may go on for long, and meanwhile `trioagent answer` takes this id.
                self._note(event, f".. {event.tool} asks a question, {event.id}")
            case Correction() | EffectNotice():
                self._note(event, f"!! {brief(event.text)}")
            case Summary():
                self._note(event, f".. {event.replaces} earlier messages are now a summary")

    def _end_message(self) -> None:
        self._streaming_branch, self._may_be_over = None, False
        self._console.out.end_line()

    def _note(self, event: Event, line: str) -> None:
        self._console.note(self._label_of(event) + line)

    def _label_of(self, event: Event) -> str:
        return self._label(event.author, is_guest=event.host is not None)

    def _label(self, author: str, *, is_guest: bool = False) -> str:
        return "" if self._single_agent and not is_guest else f"[{as_line(author)}] "


def _paragraphs(text: str) -> set[str]:
    """Split a text at blank lines, which is how a `Parallel` joins its branches' messages."""
    return {paragraph.strip() for paragraph in text.split("\n\n")} - {""}
