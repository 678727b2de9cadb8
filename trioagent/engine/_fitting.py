"""Finding a request that a model takes, after it has refused one for its size or its media.

A `Trim` says what a request leaves out. It is stored only with the reply that it has led to, so
if the refusal had quite another cause, the history loses nothing. If a stop comes between two
tries, the resume simply makes the same tries again.

The media in a run's own messages is what the user has asked about, so the run fails rather than go
on without it. A resume sends it again, perhaps to another model, and later runs leave it out. If
the agent has no `Compaction`, a huge text is treated alike, and later runs shorten it.

Media that a tool has given is another matter. The user cannot send it in another form, and the
model can do without it or call the tool again. So the run goes on, and the model is told what is
left out.
"""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence

import attrs

from ..agents._agent import Agent
from ..agents._compaction import cap_to_fit, possible_cut, room_after_overflow
from ..records._conversation import Messages, notes_of, uncopied
from ..records._errors import ContextOverflow, MediaRefused, ModelError
from ..records._events import ModelMessage, Seen, ToolReport, ToolResult, Trim, UserMessage
from ..records._limits import MAX_SMALLER_REQUESTS, MIN_SHOWN_CHARS
from ..records._media import describe_media, media_in, size_of
from ..records._request import ModelRequest
from ..records._stand_ins import key_of, results_with_media, with_words_for_media
from ..records._transcript import retell
from ._step import Step

logger = logging.getLogger("trioagent")

# A message is huge if it is this many times as long as every ordinary one, and as `_ORDINARY_SIZE`.
_HUGE_FACTOR = 4
_ORDINARY_SIZE = 2000


@attrs.define(eq=False, repr=False)
class Fitting:
    """The tries at getting one reply of an agent, and what the next is to do differently."""

    _step: Step
    _agent: Agent
    trim: Trim | None = None
    # How many messages are to be summarised before the next try.
    cut: int = 0
    _tries: int = 0
    _shortenings: int = 0
    # The trims that are yet to be tried after a refusal for media. Each replaces the one before.
    _suspects: list[Trim] | None = None

    def messages(self) -> Messages:
        """Return what the next try shows the model."""
        conversation, name = self._step.conversation, self._agent.name
        if self.trim is not None and self.trim.media:  # A steering message may have brought more.
            own = self._own_with_media(conversation.shown_to(name))
            self.trim = attrs.evolve(self.trim, media_kept=len(own))
        return conversation.shown_to(name, self.trim)

    def plan_next_try(self, error: ContextOverflow | MediaRefused) -> None:
        """Choose how to send less, or raise the error with which to give up."""
        self._tries += 1
        shown = self.messages()[:]
        sizes = [len(retell(message)) for message in shown]
        if isinstance(error, MediaRefused):
            change = self._leave_out_a_suspect(shown)
        else:
            change, self._suspects = self._make_room(shown, sizes), None
        if change is not None and self._tries <= MAX_SMALLER_REQUESTS:
            logger.warning("%s is asked again %s, after: %s", self._agent.name, change, error)
            return
        self.trim, self.cut = None, 0
        raise self._give_up(error) from error

    # Each of these makes one change and returns the words for it, or else returns None.

    def _make_room(self, shown: Sequence[Seen], sizes: Sequence[int]) -> str | None:
        """Reduce whatever takes most of the room: the older messages, media, or a long text."""
        compaction, media = self._agent.compaction, list(map(_bytes_of_media, shown))
        cut = possible_cut(compaction, self._step.conversation.placed) if compaction else 0
        if cut and 2 * sum([*sizes[:cut], *media[:cut]]) >= sum([*sizes, *media]):
            return self._summarise(cut)
        if sum(media) > sum(sizes) and (change := self._leave_out_media(shown)):
            return change
        if compaction is None:
            return self._shorten_huge_items(shown, sizes) or self._thin_out_results(shown)
        room = room_after_overflow(sum(sizes), self._shortenings + 1)
        cap = cap_to_fit(sizes, min(room, compaction._room or room))
        return self._shorten(sizes, cap) or self._summarise(cut) or self._leave_out_media(shown)

    def _summarise(self, cut: int) -> str | None:
        self.cut = cut
        return "with a summary of its older messages" if cut else None

    def _shorten_huge_items(self, shown: Sequence[Seen], sizes: Sequence[int]) -> str | None:
        """Shorten the few messages that dwarf the rest, unless one of them is this run's own."""
        cap, run_id = _size_without_huge_items(sizes), self._step.run.id
        own = (size for size, each in zip(sizes, shown, strict=True) if each.run_id == run_id)
        return None if cap is None or max(own, default=0) > cap else self._shorten(sizes, cap)

    def _shorten(self, sizes: Sequence[int], cap: int) -> str | None:
        trim = self.trim or Trim()
        if cap == trim.max_chars or max(sizes) <= cap + MIN_SHOWN_CHARS:
            return None
        self.trim, self._shortenings = attrs.evolve(trim, max_chars=cap), self._shortenings + 1
        return f"with each message shortened to {cap:,} characters"

    def _leave_out_media(self, shown: Sequence[Seen]) -> str | None:
        """Leave out some media. What the model has yet to see goes last, unless it is huge."""
        older, fresh = self._results(shown)
        earlier = self._earlier_with_media(shown)
        of_users = sum(map(_bytes_of_media, earlier))
        if sum(fresh.values()) > _HUGE_FACTOR * (sum(older.values()) + of_users):
            return self._leave_out_results(fresh)
        if not earlier or sum(older.values()) > of_users:
            return self._thin_out_results(shown)
        trim = self.trim or Trim()
        self.trim = attrs.evolve(trim, media=trim.media + len(earlier))
        return "without media of earlier turns"

    def _thin_out_results(self, shown: Sequence[Seen]) -> str | None:
        """Leave out the older half of the tools' media, or three quarters after the first time."""
        older, fresh = self._results(shown)
        kept = len(older) // (4 if self.trim and self.trim.results else 2)
        return self._leave_out_results([*older][: len(older) - kept] or fresh)

    def _leave_out_results(self, numbers: Collection[int]) -> str | None:
        if not numbers:
            return None
        trim = self.trim or Trim()
        self.trim = attrs.evolve(trim, results=(*trim.results, *numbers))
        return f"without the media of {len(numbers):,} of its tools' results"

    def _leave_out_a_suspect(self, shown: Sequence[Seen]) -> str | None:
        if self._suspects is None:
            self._suspects = self._list_suspects(shown)
        if not self._suspects:
            return None
        self.trim = trim = self._suspects.pop(0)
        whose = ["earlier turns"] * bool(trim.media) + ["tools' results"] * bool(trim.results)
        return f"without media of {' and of '.join(whose)}"

    def _list_suspects(self, shown: Sequence[Seen]) -> list[Trim]:
        """Return the ways to leave media out, ordered so that the first to help loses the least.

        New results are kept at first, because the server may only have had too many pictures. If
        the newest went in that case, the model would never see another. Among the user's messages
        the latest goes first, because the model has taken the ones before it.
        """
        trim, earlier = self.trim or Trim(), len(self._earlier_with_media(shown))
        older, fresh = map(tuple, self._results(shown))
        latest = 0 if self._own_with_media(shown) or trim.media else min(earlier, 1)
        ways = [
            *([(0, older), (0, fresh)] if fresh else []),
            *[(latest, ()), (earlier, ()), (0, older + fresh), (earlier, older + fresh)],
        ]
        return [
            attrs.evolve(trim, media=trim.media + messages, results=trim.results + results)
            for messages, results in dict.fromkeys(ways)
            if messages or results
        ]

    def _results(self, shown: Sequence[Seen]) -> tuple[dict[int, int], dict[int, int]]:
        """Return the results in `shown` that have media: those the model has seen, and the rest.

        Each dict maps a result's number, as a `Trim` counts them, to its bytes of media.
        """
        name = self._agent.name
        unseen = _yet_to_see(shown, name)
        fresh_keys, left = set(map(key_of, unseen)), set(map(key_of, results_with_media(shown)))
        older, fresh = dict[int, int](), dict[int, int]()
        for number, each in enumerate(results_with_media(self._step.conversation.shown_to(name))):
            if key_of(each) in left:
                (fresh if key_of(each) in fresh_keys else older)[number] = _bytes_of_media(each)
        return older, fresh

    def _own_with_media(self, shown: Sequence[Seen]) -> list[Seen]:
        return [each for each in _users_with_media(shown) if each.run_id == self._step.run.id]

    def _earlier_with_media(self, shown: Sequence[Seen]) -> list[Seen]:
        return [each for each in _users_with_media(shown) if each.run_id != self._step.run.id]

    def _give_up(self, error: ContextOverflow | MediaRefused) -> ModelError:
        """Return the error to raise, and leave in `trim` what later runs are to do without."""
        name, shown = self._agent.name, self._step.conversation.shown_to(self._agent.name)[:]
        own, sizes = self._own_with_media(shown), [len(retell(message)) for message in shown]
        is_medias_fault = isinstance(error, MediaRefused) or (
            sum(map(_bytes_of_media, own)) > sum(sizes)
        )
        if own and is_medias_fault:
            self.trim = Trim(media=len(own))
            parts = [describe_media(part) for message in own for part in media_in(message)]
            listed = ", ".join(parts[:3]) + " and more" * (len(parts) > 3)
            kind = MediaRefused if isinstance(error, MediaRefused) else ContextOverflow
            how = "refused" if kind is MediaRefused else "has no room for"
            return kind(
                f"the model of {name} {how} a request with {listed}: send that in a form that it "
                "takes, or resume with another model. A new message works, and goes without it. "
                f"The model's error was: {error}"
            )
        if isinstance(error, MediaRefused):
            return MediaRefused(
                f"the model of {name} refused a request, and it did not help to leave out what "
                f"media the conversation has: {error}"
            )
        largest = max(shown, key=lambda message: len(retell(message)) + _bytes_of_media(message))
        if self._agent.compaction is not None:
            remedy = "Making it shorter has not helped: check its instruction, tools and max_tokens"
        else:
            remedy = "Give the agent a Compaction and resume"
            if isinstance(largest, ToolResult | ToolReport):
                remedy += ", and the tool a max_result_chars"
            if largest.run_id == self._step.run.id and _size_without_huge_items(sizes):
                remedy += ". A new message goes with only the start and the end of that"
            else:
                remedy += ", or begin a new session"
        return ContextOverflow(
            f"the conversation overflows the context of the model of {name}. The largest of its "
            f"{len(shown):,} messages is {_describe(largest)}. {remedy}. The model's error was: "
            f"{error}"
        )


def with_less_media_of_tools(request: ModelRequest) -> Iterator[ModelRequest]:
    """Yield smaller requests for a fallback that has refused this one. No trim is stored."""
    shown, notes = list(uncopied(request.messages)), notes_of(request.messages)
    seen = len(shown) - len(_yet_to_see(shown, request.agent))
    places = [place for place, each in enumerate(shown) if results_with_media([each])]
    older, fresh = (frozenset(p for p in places if (p < seen) is old) for old in (True, False))
    for bare in filter(None, dict.fromkeys([older, fresh, older | fresh])):
        less = [with_words_for_media(m) if p in bare else m for p, m in enumerate(shown)]
        yield attrs.evolve(request, messages=Messages(less, (), notes))


def _yet_to_see(shown: Sequence[Seen], agent: str) -> list[Seen]:
    """Return the messages that have come since an agent's last reply, the newest first."""
    return list(
        itertools.takewhile(
            lambda each: not (isinstance(each, ModelMessage) and each.author == agent),
            reversed(shown),
        )
    )


def _size_without_huge_items(sizes: Sequence[int]) -> int | None:
    """Return the size of the largest ordinary message, if huge ones take much of the room.

    A conversation that has simply grown too long has none, and only a summary can save that.
    """
    huge, total = 0, sum(sizes)
    for size, next_size in itertools.pairwise([*sorted(sizes, reverse=True), 0]):
        huge, ordinary = huge + size, max(next_size, _ORDINARY_SIZE)
        if size >= _HUGE_FACTOR * ordinary and 4 * huge >= total:
            return ordinary
    return None


def _users_with_media(shown: Sequence[Seen]) -> list[Seen]:
    return [each for each in shown if isinstance(each, UserMessage) and media_in(each)]


def _bytes_of_media(message: Seen) -> int:
    return sum(map(size_of, media_in(message)))


def _describe(message: Seen) -> str:
    match message:
        case ToolResult() | ToolReport():
            what = f"a result of the tool {message.name}"
        case UserMessage():
            what = "a message of the user"
        case ModelMessage():
            what = f"a message of {message.author}"
        case _:
            what = f"a {type(message).__name__}"
    media = f" and {size:,} bytes of media" if (size := _bytes_of_media(message)) else ""
    return f"{what} in run {message.run_id}, with about {len(retell(message)):,} characters{media}"
