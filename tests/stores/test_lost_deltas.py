"""Whatever becomes of datagrams, each follower's deltas add up to the messages."""

import tempfile
from unittest import mock

import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.streams import Writer, check_deltas
from trioagent import Agent, Handover, ModelError, Runner, TextDelta
from trioagent.engine import _mirror, _relay
from trioagent.stores.sqlite._pipes import PipeTransport

# A datagram arrives as often as its fate has numbers, each after that many later datagrams.
fates = st.lists(st.lists(st.integers(0, 3), max_size=2), max_size=30)
steps = st.lists(
    st.sampled_from(["say", "say", "say", "join", "catch up", "catch up", "fail", "hand over"]),
    min_size=6,
    max_size=16,
)


class Network:
    """Datagrams meet their fates, and once those have run out, they simply arrive."""

    def __init__(self, fates):
        self._fates, self._on_the_way, self.transports = iter(fates), [], {}

    def carry(self, sender, to, text):
        self._on_the_way += [(wait, sender, to, text) for wait in next(self._fates, [0])]
        due = [rest for wait, *rest in self._on_the_way if not wait]
        self._on_the_way = [(wait - 1, *rest) for wait, *rest in self._on_the_way if wait]
        for sender, to, text in due:
            self.transports[to]._on_datagram(sender, text)


class Follower:
    """A reader that reads on from one owner to the next."""

    def __init__(self, events):
        self._events, self.seen, self._changed = events, [], trio.Event()

    async def read(self):
        while getattr(self.seen and self.seen[-1], "status", None) != "completed":
            async for event in self._events:
                self.seen.append(event)
                self._changed.set()

    async def catch_up(self, text):
        while len(had := "".join(e.text for e in self.seen if type(e) is TextDelta)) < len(text):
            self._changed = trio.Event()
            await self._changed.wait()
        assert had == text


async def play(path, steps, network):
    async def send(self, to, text, **options):
        await trio.lowlevel.checkpoint()
        network.carry(self.address(), to, text)

    def join():
        followers.append(Follower(other.events("r", deltas=True)))
        nursery.start_soon(followers[-1].read)

    model, followers, texts = Writer(), [], [""]
    agent = Agent("agent", model=model, fallback=model)
    with mock.patch.object(PipeTransport, "send", send), trio.fail_after(60):
        async with Runner(agent, store=path) as owner, Runner(agent, store=path) as other:
            for runner in (owner, other):
                network.transports[runner.store._transport.address()] = runner.store._transport
                runner.store._poll_interval = 0.005
            async with trio.open_nursery() as nursery:
                steps, block = enumerate(steps), owner.start("go", run_id="r")
                while block:
                    async with block as run:
                        block, has_failed = None, False
                        if not followers:
                            join()
                        for number, step in steps:
                            if step == "say":
                                await model.say(f"<{number}", "é>")
                                texts[-1] += f"<{number}é>"
                            elif step == "join":
                                join()
                            elif step == "catch up":
                                await followers[-1].catch_up("".join(texts))
                            elif step == "fail" and not has_failed:
                                await model.fail(ModelError("overloaded"))
                                texts, has_failed = [*texts, ""], True
                            elif step == "hand over":
                                await model.say()
                                run.stop(Handover())
                                texts, (owner, other) = [*texts, ""], (other, owner)
                                block = owner.resume("r")
                                break
                        else:
                            await model.finish(".")
                            texts[-1] += "."
                        await run.wait()
    for follower in followers:
        assert check_deltas(follower.seen) == [text for text in texts if text]
        seqs = [event.seq for event in follower.seen if event.seq]
        assert seqs == list(range(1, len(seqs) + 1))


@settings(max_examples=settings().max_examples // 25)
@given(steps, fates)
def test_no_text_is_doubled_or_missing(steps, fates):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(_relay, _ASK_EVERY=0, _PAUSE=0),
        mock.patch.object(_mirror, "_DATAGRAM_SIZE", 3),
    ):
        trio.run(play, f"{folder}/runs.db", steps, Network(fates))
