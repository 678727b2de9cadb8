"""The npm clients of both protocols, with the client code of the docs, against the server."""

import contextlib
import json
import signal

import pytest
import trio
from pydantic import BaseModel

from tests.server.chat.bench import ACCOUNT, served
from tests.server.serving import serving
from tests.server.test_processes import APP, replica
from tests.support.servers.openai_chat import HANG, Reply, delta, serve
from trioagent import (
    Agent,
    Handover,
    ModelError,
    ModelReply,
    Parallel,
    Runner,
    Sequential,
    Text,
    Workflow,
)
from trioagent.testing import ScriptedModel

pytestmark = pytest.mark.slow


class Client:
    """One tab. Its methods return once the stream that they begin has ended."""

    def __init__(self, js, url):
        self.js, self.url = js, str(url).rstrip("/") + self.path

    async def say(self, text):
        await self.begin(text)
        await self.settle()

    async def settle(self):
        await self.js("await pending")

    async def until_it_reads(self, text):
        await self.js(f"await until(() => {self.TEXTS}.includes({text!r}))")

    async def texts(self):
        return await self.js(f"return {self.TEXTS}")

    async def agrees_with_the_store(self):
        """Check that the streams have built what the history route gives."""
        stored = await self.js(f"return (await (await fetch('{self.url}/c/messages')).json())")
        shown = await self.js("return chat.messages")
        assert self.comparable(shown) == self.comparable(stored["messages"])
        return shown


class AiSdk(Client):
    path = "/ai-sdk"
    TEXTS = "chat.messages.flatMap(m => m.parts).filter(p => p.type == 'text').map(p => p.text)"

    async def open(self, options=""):
        await self.js(
            f"({{chat, stop}} = await openChat({{api: '{self.url}', id: 'c', {options}}}));"
            "pending = chat.resumeStream()"
        )

    async def begin(self, text):
        await self.js(f"await pending; pending = chat.sendMessage({{text: {text!r}}})")

    async def leave(self):
        await self.js("await chat.stop()")

    async def stop(self):
        await self.js("await stop(); await pending")

    async def go_on(self):
        await self.js("await chat.sendMessage()")

    async def approve(self, approved):
        await self.js(
            "const {approval} = chat.lastMessage.parts.find(p => p.state == 'approval-requested');"
            "let isSent; const {transport} = chat, send = transport.sendMessages;"
            "transport.sendMessages = given => (isSent = send.call(transport, given));"
            f"const approved = {json.dumps(approved)};"
            "await chat.addToolApprovalResponse({id: approval.id, approved});"
            "await until(() => isSent && chat.status == 'ready'); delete transport.sendMessages"
        )

    async def answer(self, value):
        await self.js(
            "const {id} = chat.lastMessage.parts.find(p => p.data?.open).data;"
            f"await chat.sendMessage(undefined, {{body: {{answers: {{[id]: {value!r}}}}}}})"
        )

    async def status(self):
        await self.js("await until(() => chat.lastMessage.metadata.status != 'running')")
        return await self.js("return chat.lastMessage.metadata.status")

    def comparable(self, messages):
        def plain(part):
            return {k: v for k, v in part.items() if (k, part["type"]) != ("id", "reasoning")}

        def parts(message):
            # Parallel branches are in the order of their first words in one, and of their last in
            # the other.
            return sorted(json.dumps(plain(part), sort_keys=True) for part in message["parts"])

        return [message | {"parts": parts(message)} for message in messages]


class AgUi(Client):
    path = "/ag-ui"
    TEXTS = (
        "chat.messages.filter(m => ['user', 'assistant'].includes(m.role) && m.content)"
        ".map(m => m.content)"
    )

    async def open(self):
        await self.js(
            f"chat = new TrioAgent({{url: '{self.url}', threadId: 'c'}});"
            "pending = chat.follow('connectAgent')"
        )

    async def begin(self, text):
        await self.js(
            "await pending;"
            f"chat.addMessage({{id: crypto.randomUUID(), role: 'user', content: {text!r}}});"
            "pending = chat.follow('runAgent')"
        )

    async def leave(self):
        await self.js("chat.abortRun(); await pending")

    async def stop(self):
        await self.js("await chat.stop(); await pending")

    async def go_on(self):
        await self.js("await (pending = chat.follow('runAgent'))")

    async def approve(self, approved):
        await self.answer({"approved": approved})

    async def answer(self, value):
        await self.js(
            "const interruptId = chat.pendingInterrupts[0].id;"
            f"const resume = [{{interruptId, status: 'resolved', payload: {json.dumps(value)}}}];"
            "await (pending = chat.follow('runAgent', {resume}))"
        )

    async def status(self):
        return await self.js("return (await pending).metadata.status")

    def comparable(self, messages):
        return {m["id"]: {k: v for k, v in m.items() if k != "error"} for m in messages}


@pytest.fixture(params=[AiSdk, AgUi])
def kind(request):
    return request.param


@contextlib.asynccontextmanager
async def tab(js, kind):
    async with served() as bench:
        client = kind(js, bench.client.base_url)
        await client.open()
        yield bench, client


async def test_each_kind_of_part_is_built_as_the_store_has_it(js, kind):
    async with tab(js, kind) as (_, client):
        for text in ("Hello", "think", "look draw crash", "watch", "ramble"):
            await client.say(text)
            assert await client.status() == "completed"
            await client.agrees_with_the_store()
        assert (await client.texts())[:4] == ["Hello", "Answer 1.", "think", "It is so."]


@pytest.mark.parametrize("said", ["look pay", "clerk"])
@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_is_given_after_a_reload(js, kind, said, approved):
    async with tab(js, kind) as (bench, client):
        await client.say(said)
        await client.agrees_with_the_store()
        await client.open()
        await client.settle()
        assert await client.status() == "waiting"
        await client.approve(approved)
        assert await client.status() == "completed"
        assert bench.made.count("pay") == approved
        assert (await client.texts()).count("One moment.") == 1
        await client.agrees_with_the_store()


async def test_the_ai_sdk_approves_one_call_and_declines_another(js):
    async with tab(js, AiSdk) as (bench, client):
        await client.say("pay pay")
        await client.approve(True)
        assert (await client.status(), bench.made) == ("waiting", ["pay"])
        await client.approve(False)
        parts = (await client.agrees_with_the_store())[-1]["parts"]
        states = [part["state"] for part in parts if part["type"] == "tool-pay"]
        assert (states, bench.made) == (["output-available", "output-denied"], ["pay"])


async def test_stop_closes_an_open_approval(js, kind):
    async with tab(js, kind) as (bench, client):
        await client.say("pay clerk")
        await client.stop()
        await client.say("Next")
        await client.agrees_with_the_store()
        assert ((await bench.runner.runs())[0].status, bench.made) == ("aborted", [])


async def test_an_approved_call_asks_a_question(js, kind):
    async with tab(js, kind) as (_, client):
        await client.say("deliver")
        await client.approve(True)
        assert await client.status() == "waiting"
        await client.answer("Friday")
        assert await client.texts() == ["deliver", "One moment.", "Got Friday."]
        await client.agrees_with_the_store()


async def test_a_reload_reattaches_and_stop_aborts(js, kind):
    async with tab(js, kind) as (bench, client):
        await client.begin("slow")
        await client.until_it_reads("So far ")
        await client.leave()
        await client.open()
        await client.until_it_reads("So far ")
        await client.stop()
        assert await client.status() == "aborted"
        await client.say("Next")
        assert await client.texts() == ["slow", "So far ", "Next", "Answer 2."]
        assert len(bench.requests) == 2
        await client.agrees_with_the_store()


@pytest.mark.parametrize(
    ("said", "shown"), [("search", "searching"), ("helper", {"agent": "helper", "text": "So far "})]
)
async def test_a_tool_and_a_nested_run_show_their_progress(js, kind, said, shown):
    async with tab(js, kind) as (bench, client):
        await js("update = null; chat.subscribe?.({onCustomEvent: e => void (update = e.event)})")
        await client.begin(said)
        progress = {
            AiSdk: "chat.lastMessage?.parts.find(part => part.preliminary)?.output",
            AgUi: "update?.value.value",
        }[kind]
        assert await js(f"await until(() => {progress}); return {progress}") == shown
        bench.release.set()
        await client.settle()
        await client.agrees_with_the_store()


async def test_a_stop_waits_for_the_message_that_it_would_overtake(js, kind):
    async with tab(js, kind) as (bench, client):
        await client.settle()
        # The message is held up until Stop is pressed, and any stop that was sent is answered.
        await js(
            "const direct = fetch; isHeld = false; stopping = null;"
            "const held = new Promise(resolve => (letGo = resolve));"
            "fetch = async (url, init) => {"
            " if (url.endsWith('/stop')) return (stopping = direct(url, init));"
            " isHeld = true; await held; await stopping; fetch = direct; return direct(url, init) }"
        )
        await client.begin("slow")
        press = {AiSdk: "stop()", AgUi: "chat.stop()"}[kind]
        await js(f"await until(() => isHeld); const done = {press}; letGo(); await done")
        await client.settle()
        assert [run.status for run in await bench.runner.runs()] == ["aborted"]
        assert await client.status() == "aborted"


async def test_a_handover_doubles_no_text(js, kind):
    async with tab(js, kind) as (bench, client):
        await client.begin("slow")
        await client.until_it_reads("So far ")
        [record] = await bench.runner.runs()
        await bench.runner.stop(record.id, Handover())
        bench.release.set()
        assert await client.status() == "completed"
        assert await client.texts() == ["slow", "So far so good."]
        await client.agrees_with_the_store()


async def test_a_failed_turn_goes_on_from_where_it_was(js, kind):
    async with tab(js, kind) as (bench, client):
        await client.say("flaky")
        assert (await client.status(), await client.texts()) == ("failed", ["flaky", "Half "])
        await client.go_on()
        assert (await client.texts(), bench.made) == (["flaky", "Whole."], ["look"])
        await client.agrees_with_the_store()


async def test_branches_workflows_and_replies_that_are_asked_for_again(js, kind):
    class Total(BaseModel):
        cents: int

    both_began = trio.Event()

    class Steady:
        async def generate(self, request, emit):
            emit(Text("Left "))
            await both_began.wait()
            return ModelReply([Text("Left side.")])

    def spare(request):
        both_began.set()
        return "Right side."

    async def finish(ctx):
        return f"In all: {(await ctx.run(adder, 'Add.')).output.cents}"

    down = ScriptedModel([["Wrong ", ModelError("it is down")]])
    right = Agent("right", model=down, fallback=ScriptedModel(spare))
    adder = Agent("adder", model=ScriptedModel(["Five", '{"cents": 5}']), output_type=Total)
    both = Parallel("both", [Agent("left", model=Steady()), right])
    async with serving(Runner(Sequential("all", [both, Workflow("end", finish, [adder])]))) as http:
        client = kind(js, http.base_url)
        await client.open()
        await client.say("Go")
        texts = await client.texts()
        assert sorted(texts[1:3]) == ["Left side.", "Right side."]
        assert texts[3:] == ['{"cents": 5}', "In all: 5"]
        await client.agrees_with_the_store()


async def test_an_adk_graph_streams_and_asks(js, kind):
    from tests.support.graph_apps import load

    async with serving(Runner(load("shop"), app="shop")) as http:
        client = kind(js, http.base_url)
        await client.open()
        await client.say("order")
        assert await client.texts() == ["order", "Got [{'paid': 5}].", "All done."]
        await client.say("ask")
        await client.answer("red")
        assert await client.status() == "completed"
        await client.say("refund")
        await client.approve(True)
        assert (await client.texts())[-1] == "Got [{'refunded': 5}]."
        await client.agrees_with_the_store()


async def test_the_ai_sdk_regenerates_and_edits(js):
    async with tab(js, AiSdk) as (bench, client):
        await client.say("First")
        await client.say("Second")
        await js("await chat.regenerate()")
        assert await client.texts() == ["First", "Answer 1.", "Second", "Answer 3."]
        await client.open()
        await js("await pending; await chat.regenerate({messageId: chat.lastMessage.id})")
        await client.agrees_with_the_store()
        await js("await chat.sendMessage({text: 'Other', messageId: chat.messages[0].id})")
        await client.open()
        await client.settle()
        assert (await client.texts(), bench.heard()) == (["Other", "Answer 5."], ["Other"])


async def test_the_ai_sdk_retries_with_regenerate_and_no_tool_runs_twice(js):
    async with tab(js, AiSdk) as (bench, client):
        lose = (
            "await pending; const direct = fetch; fetch = async (url, init) => {"
            " fetch = direct; await (await direct(url, init)).text(); throw Error('lost') };"
        )
        await js(lose + "await chat.sendMessage({text: 'look'}); await chat.regenerate()")
        assert bench.made == ["look"]
        await js(lose + "await chat.regenerate(); await chat.regenerate()")
        assert bench.made == ["look", "look"]
        await client.agrees_with_the_store()


async def test_the_ai_sdk_regenerates_an_earlier_turn_once_it_has_chosen_for_its_effects(js):
    async with tab(js, AiSdk) as (bench, client):
        await client.say("charge")
        await client.say("Second")
        await js("await chat.regenerate({messageId: chat.messages[1].id})")
        assert "EffectsStand" in await js("return chat.error.message")
        await js("await chat.regenerate({body: {effects: 'undo'}})")
        assert bench.made == ["charge", "refund", "charge"]
        assert await client.texts() == ["charge", "One moment.", "Got charged."]


async def test_the_ai_sdk_makes_no_call_again_after_an_approval_or_a_reload(js):
    async with served() as bench:
        client = AiSdk(js, bench.client.base_url)
        options = "onToolCall: it => void calls.push(it.toolCall), onError: e => errors.push(e)"
        await js("calls = []; errors = []")
        await client.open(options)
        await client.say("pay locate")
        await client.approve(True)
        assert await js("return [calls.length, errors.length]") == [1, 0]
        await client.open(options)
        assert await js("await pending; return [calls.length, errors.length]") == [1, 1]
        await js("await chat.addToolOutput({tool: 'locate', ...calls[0], output: 'Oslo'})")
        await client.until_it_reads("Got Oslo.")
        assert await client.status() == "completed"


async def test_the_ai_sdk_leaves_a_call_to_the_device_that_sent_the_message(js):
    async with served() as bench:
        client = AiSdk(js, bench.client.base_url)
        options = "onToolCall: it => void calls.push(it.toolCall), onError: e => errors.push(e)"
        await js("calls = []; errors = []")
        message = {"id": "phone", "role": "user", "parts": [{"type": "text", "text": "locate"}]}
        await bench.client.post("/ai-sdk", json={"id": "c", "messages": [message]})
        await client.open(options)
        assert await js("await pending; return [calls.length, errors.length]") == [0, 1]


async def test_the_ai_sdk_runs_a_tool_in_the_client(js):
    async with served() as bench:
        client = AiSdk(js, bench.client.base_url)
        await js("calls = []")
        await client.open(
            "onToolCall: ({toolCall: {toolName: tool, toolCallId}}) => {"
            " calls.push(tool); chat.addToolOutput({tool, toolCallId, output: 'Oslo'}) }"
        )
        await client.begin("look locate")
        await client.until_it_reads("Got Oslo.")
        assert (await client.status(), await js("return calls")) == ("completed", ["locate"])
        await client.agrees_with_the_store()


async def test_the_ai_sdk_works_with_its_own_defaults(js):
    async with served() as bench:
        client = AiSdk(js, bench.client.base_url)
        approval = await js(
            f"const transport = new ai.DefaultChatTransport({{api: '{client.url}'}});"
            "const sendAutomaticallyWhen = ai.lastAssistantMessageIsCompleteWithApprovalResponses;"
            "chat = new Chat({id: 'c', transport, sendAutomaticallyWhen});"
            "const url = 'data:image/png;base64,AA==';"
            "const files = [{type: 'file', mediaType: 'image/png', url}];"
            "await chat.sendMessage({text: 'look pay', files});"
            "return chat.lastMessage.parts.at(-1).approval"
        )
        assert f'{{"account": {ACCOUNT}, "currency": "EUR"}}' in approval["requestReason"]
        await client.approve(True)
        assert bench.made == ["look", "pay"]
        await client.agrees_with_the_store()
        await js("await ai.validateUIMessages({messages: chat.messages})")


async def test_ag_ui_shares_state_and_runs_a_tool_in_the_client(js):
    async with served() as bench:
        state = await js(
            f"chat = new HttpAgent({{url: '{bench.client.base_url}/ag-ui', threadId: 'c'}});"
            "chat.addMessage({id: 'm', role: 'user', content: 'look locate'});"
            "chat.setState({theme: 'dark'});"
            "const tools = [{name: 'locate', description: 'Where?', parameters: {}}];"
            "let due;"
            "const onRunFinishedEvent = end => { due = end.pendingToolCallIds };"
            "await chat.runAgent({tools}, {onRunFinishedEvent});"
            "chat.addMessage({id: 't', role: 'tool', toolCallId: due[0], content: 'Oslo'});"
            "await chat.runAgent({tools});"
            "return chat.state"
        )
        assert state == {"theme": "dark", "city": "Oslo"}
        messages = await AgUi(js, bench.client.base_url).agrees_with_the_store()
        assert messages[-1]["content"] == "Got Oslo."


async def test_an_ag_ui_tab_that_has_missed_a_turn_gets_it_in_its_place(js):
    async with served() as bench:
        client = AgUi(js, bench.client.base_url)
        await js(f"chat = new HttpAgent({{url: '{client.url}', threadId: 'c'}})")
        say = "chat.addMessage({id: '%s', role: 'user', content: 'Hi'}); await chat.runAgent()"
        await js(say % "a")
        await bench.runner.run("Elsewhere", session="c")
        await js(say % "b")
        assert await client.texts() == [
            "Hi",
            "Answer 1.",
            "Elsewhere",
            "Answer 2.",
            "Hi",
            "Answer 3.",
        ]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_both_clients_reattach_to_the_other_replica(js, tmp_path, monkeypatch, number, code):
    monkeypatch.delenv("TRIOAGENT_TOKEN", raising=False)
    (tmp_path / "app.py").write_text(APP)
    cut = Reply(delta("So far"), HANG)
    async with serve(cut, cut, "Finished.", "Finished.") as model:
        words = tmp_path, "serve", "app.py"
        async with (
            replica(*words, OPENAI_BASE_URL=model.url) as (process, one),
            replica(*words, OPENAI_BASE_URL=model.url) as (_, two),
        ):
            # This stands for a load balancer. The tabs of `stayed` go straight to the second.
            await js(
                f"target = '{one.base_url}'; direct = fetch;"
                "fetch = (url, init) => direct(url.replace('lb:', target), init);"
                "read = each => each.messages.map(m => m.content ?? "
                " m.parts.filter(p => p.type == 'text').map(p => p.text).join('|'));"
                "const {chat} = await openChat({api: 'lb:/ai-sdk', id: 'a'});"
                "const agent = new TrioAgent({url: 'lb:/ag-ui', threadId: 'b'});"
                "agent.addMessage({id: 'm', role: 'user', content: 'Go'});"
                "chat.sendMessage({text: 'Go'}); pending = agent.follow('runAgent');"
                "moved = [chat, agent];"
                "await until(() => moved.every(each => read(each)[1] == 'So far'));"
                f"stayed = [(await openChat({{api: '{two.base_url}/ai-sdk', id: 'a'}})).chat,"
                f" new TrioAgent({{url: '{two.base_url}/ag-ui', threadId: 'b'}})];"
                "once = Promise.all([stayed[0].resumeStream(), stayed[1].follow('connectAgent')]);"
                "await until(() => stayed.every(each => read(each)[1] == 'So far'));"
                f"target = '{two.base_url}'"
            )
            process.send_signal(number)
            assert await process.wait() == code
            shown = await js(
                "await once; await pending;"
                "await until(() => [moved[0], stayed[0]].every("
                " each => each.lastMessage.metadata.status == 'completed'));"
                "fetch = direct; return [...moved, ...stayed].map(read)"
            )
    assert shown == [["Go", "Finished."]] * 4
