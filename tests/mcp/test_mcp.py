"""MCP toolsets against real server processes, which `support/servers/mcp_programs.py` has."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import trio

from tests.mcp.rig import eventually
from tests.support.basics import finish, receipts, results, scripted
from trioagent import Abort, Agent, Detach, Image, MemoryStore, Runner, ToolResult, ToolUpdate
from trioagent.testing import ScriptedModel, call

PROGRAM = [sys.executable, Path(__file__).parents[1] / "support/servers/mcp_programs.py"]
SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def mcp():
    import trioagent.mcp

    return trioagent.mcp


class Site:
    """A folder in which servers run and leave their notes."""

    def __init__(self, mcp, folder):
        self.mcp, self.folder = mcp, folder
        self.listener = self.process = None
        (folder / "notes").touch()

    def plain(self, *flaws, **options):
        return self.mcp.MCPToolset.stdio([*PROGRAM, "plain", *flaws], cwd=self.folder, **options)

    def official(self, kind, **options):
        if kind.endswith("stdio"):
            cache = {k: v for k, v in os.environ.items() if k == "PYTHONPYCACHEPREFIX"}
            command = [*PROGRAM, kind]
            return self.mcp.MCPToolset.stdio(command, cwd=self.folder, env=cache, **options)
        self.serve(kind)
        return self.mcp.MCPToolset.http(f"http://{self.address}/mcp", **options)

    def listen(self):
        self.listener = self.listener or socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"

    def serve(self, kind):
        self.listen()
        self.kill()
        fd = self.listener.fileno()
        env = {**os.environ, "LISTENER": str(fd)}
        self.process = subprocess.Popen([*PROGRAM, kind], cwd=self.folder, env=env, pass_fds=[fd])

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def notes(self, kind):
        lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [words[1:] for words in map(json.loads, lines) if words[0] == kind]

    async def noted(self, kind, count=1):
        await eventually(lambda: len(self.notes(kind)) >= count)
        return self.notes(kind)[count - 1]

    def living(self):
        command = ["ps", "-o", "stat=", "-p", ",".join(str(pid) for (pid,) in self.notes("pid"))]
        states = subprocess.run(command, capture_output=True, text=True).stdout.split()
        return [state for state in states if not state.startswith("Z")]

    async def emptied(self):
        """Check that the servers were reaped. Their children, once killed, are up to init."""
        with pytest.raises(ProcessLookupError):
            os.kill(self.notes("pid")[0][0], 0)
        await eventually(lambda: not self.living())


@pytest.fixture
def site(mcp, tmp_path):
    site = Site(mcp, tmp_path)
    yield site
    site.kill()
    if site.listener:
        site.listener.close()


@pytest.fixture(
    params=[
        pytest.param(kind, marks=pytest.mark.slow)
        for kind in ("stdio", "http", "old-stdio", "old-http")
    ]
)
def kind(request):
    return request.param


def obedient(*toolsets):
    """An agent that makes the calls that `ask` puts in the message, one after another."""

    def reply(request):
        model.offered = {spec.name: spec for spec in request.tools}
        calls = json.loads(request.messages[0].text)[request.step :]
        return call(calls[0][0], **calls[0][1]) if calls else "done"

    model = ScriptedModel(reply)
    return Agent("agent", model=model, tools=toolsets)


def message(*calls):
    return json.dumps([(each.name, each.args) for each in calls])


async def ask(runner, *calls):
    record = await runner.run(message(*calls))
    found = await results(runner, record.id)
    return [(r.error_code, r.value) if r.error_code else r.value for r in found]


# The mcp package's own server, on each transport and each generation of the protocol.


async def test_results_progress_and_a_changed_list(site, kind):
    agent = obedient(site.official(kind))
    async with Runner(agent) as runner:
        names = "order", "names", "picture", "large", "refuse"
        *good, refused, bad = await ask(
            runner, call("add", a=1, b=2), *map(call, names), call("add")
        )
        picture = "[Image: image/png, 5 bytes]"
        assert good == [3, {"items": [1, 2]}, ["a", "b"], [picture], "x" * 2_000_000]
        assert refused[0] == bad[0] == "TOOL_ERROR"
        assert "no such order" in refused[1]
        assert agent.model.offered["add"].description == "Add two numbers."
        assert agent.model.offered["add"].parameters["required"] == ["a", "b"]

        async with runner.start(message(call("count"))) as run:
            updates = [event.value async for event in run if isinstance(event, ToolUpdate)]
        assert updates == [{"progress": n, "total": 2, "message": f"step {n}"} for n in (1, 2)]
        [result] = await results(runner, run.id)
        assert result.value == result.call_id

        await ask(runner, call("grow", name="fresh"))
        with trio.fail_after(60):  # Over HTTP, the notice has a stream of its own.
            while await ask(runner, call("fresh")) != ["new"]:
                pass
    if kind == "http":
        # At first, once notices are agreed, and after the change.
        assert [note[3] for note in site.notes("request")].count("tools/list") <= 3
    elif kind == "old-http":
        assert site.notes("request")[-1][0] == "DELETE"
    else:
        await site.emptied()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stdio", "old-stdio", "old-http"])
async def test_questions_are_answered_here_and_by_another_worker(site, kind):
    calls = [call("book", show="Tosca"), call("book", show="Aida")]
    agent = scripted(calls, "done", tools=[site.official(kind, elicitation=True)])

    async def answer(runner, record):
        asked = {each.details["message"]: each for each in record.questions}
        assert asked.keys() == {"Which row for Tosca?", "Which row for Aida?"}
        assert all(each.args["show"] in message for message, each in asked.items())
        answers = {each.id: each.args["show"][0] for each in record.questions}
        await finish(runner, record.id, answers=answers)
        assert {each.value for each in await results(runner, record.id)} == {"Tosca T", "Aida A"}

    store = MemoryStore()
    async with Runner(agent, store=store) as runner:
        first, second = await runner.run("go"), await runner.run("go")
        asked = site.notes("asking")
        await answer(runner, first)
        if kind.startswith("old"):  # Its requests were held open, and not made again.
            assert (len(asked), site.notes("asking")) == (4, asked)
    async with Runner(agent, store=store) as runner:
        await answer(runner, second)


async def test_the_handler_sees_each_stop(site, kind):
    async with Runner(obedient(site.official(kind))) as runner:
        for count, reason in enumerate([Detach(), Abort()], 1):
            async with runner.start(message(call("wait"))) as run:
                await site.noted("waiting", count)
                run.stop(reason)
            assert receipts(run.record) == [("wait", "cancelled")]
            assert await site.noted("cancelled", count) == [run.record.receipts[0].call_id]
        assert await ask(runner, call("add", a=1, b=2)) == [3]
        assert len(site.notes("pid")) == 1

        async with runner.start(message(call("wait"))):
            last = await site.noted("waiting", 3)
    assert await site.noted("cancelled", 3) == last


async def test_the_handler_sees_a_timeout(site, kind):
    async with Runner(obedient(site.official(kind, timeout=1))) as runner:
        [(code, text)] = await ask(runner, call("wait"))
        assert code == "TOOL_TIMEOUT"
        assert "may have" in text
        assert await site.noted("cancelled") == await site.noted("waiting")


async def test_a_server_that_dies_in_a_call_is_used_again(site, kind):
    async def restart():
        await eventually(lambda: site.process.poll() is not None)
        site.serve(kind)

    async with Runner(obedient(site.official(kind))) as runner, trio.open_nursery() as nursery:
        if site.process:
            nursery.start_soon(restart)
        (code, text), after = await ask(runner, call("die"), call("add", a=1, b=2))
    assert (code, after) == ("TOOL_ERROR", 3)
    assert "was lost during the call" in text
    assert "may have taken effect" in text


@pytest.mark.slow
def test_a_stream_that_the_server_closes_is_resumed(site):
    async def main():
        async with Runner(obedient(site.official("old-resumable-http"))) as runner:
            return await ask(runner, call("hang_up"))

    # The mcp package reads a resumed stream itself, and does not close its generators.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Async generator", ResourceWarning)
        assert trio.run(main) == ["resumed"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bare-http", "old-bare-http"])
async def test_a_server_without_streams_or_sessions(site, kind):
    async with Runner(obedient(site.official(kind))) as runner:
        assert await ask(runner, call("add", a=1, b=2), call("names")) == [3, ["a", "b"]]


@pytest.mark.slow
async def test_a_forgotten_session_costs_no_call(site):
    async with Runner(obedient(site.official("old-http"))) as runner:
        await ask(runner)
        site.serve("old-http")
        assert await ask(runner, call("add", a=1, b=2)) == [3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["http", "old-http"])
async def test_a_frozen_http_server_holds_up_no_stop(site, kind, caplog):
    async with Runner(obedient(site.official(kind)), grace=2) as runner:
        async with runner.start(message(call("wait"))) as first:
            async with runner.start(message(call("wait"))) as second:
                await site.noted("waiting", 2)
                site.process.send_signal(signal.SIGSTOP)
    assert receipts(first.record) == receipts(second.record) == [("wait", "cancelled")]
    assert "cut short" not in caplog.text


@pytest.mark.slow
async def test_http_credentials_are_sent_and_never_shown(site, mcp, caplog):
    caplog.set_level(logging.DEBUG)
    site.serve("old-http")
    shown = []
    for login, headers, sent in [
        ("", {"Authorization": f"Bearer {SECRET}\n"}, f"Bearer {SECRET}"),
        (f"me:{SECRET}@", None, "Basic bWU6aHVudGVyMi1odW50ZXIy"),
    ]:
        base = f"http://{login}{site.address}"
        toolset = mcp.MCPToolset.http(f"{base}/mcp?key={SECRET}", headers=headers)
        async with Runner(obedient(toolset)) as runner:
            assert await ask(runner, call("add", a=1, b=2)) == [3]
        assert site.notes("request")[-1][:3] == ["DELETE", f"key={SECRET}", sent]

        locked = mcp.MCPToolset.http(f"{base}/locked?key={SECRET}", headers=headers)
        async with Runner(obedient(locked)) as runner:
            with pytest.raises(mcp.MCPServerError, match=r"HTTP 401: refused \*\*\*") as caught:
                await ask(runner)
            shown += [repr(toolset), repr(caught.value), repr(await runner.runs())]
    assert "HTTP Request" in caplog.text
    for text in [*shown, caplog.text]:
        assert SECRET not in text
        assert "bWU6aHVudGVy" not in text


async def test_an_http_server_that_is_silent_or_absent(site, mcp):
    site.listen()
    toolset = mcp.MCPToolset.http(f"http://{site.address}/mcp", connect_timeout=0.2)
    async with Runner(obedient(toolset)) as runner:
        with pytest.raises(mcp.MCPServerError, match=f"{site.address} did not answer within 0.2 s"):
            await ask(runner)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        toolset = mcp.MCPToolset.http(f"http://127.0.0.1:{deaf.getsockname()[1]}", name="shop")
        async with Runner(obedient(toolset)) as runner:
            with pytest.raises(mcp.MCPServerError, match=r"shop did not connect \(ConnectError"):
                await ask(runner)


# A server written by hand.


async def test_the_list_is_paged_and_kept_until_it_changes(site):
    agent = obedient(site.plain())
    async with Runner(agent) as runner:
        assert not site.notes("pid")
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(ask, runner, call("act"), call("act"))
        assert list(agent.model.offered) == ["answer", "act", "wait"]
        assert len(site.notes("tools/list")) == 2
        assert await ask(runner, call("act", how="grow"), call("grown")) == ["act", "grown"]
    assert site.notes("end of input")
    await site.emptied()
    async with Runner(agent) as runner:
        assert await ask(runner, call("act")) == ["act"]


async def test_names_are_chosen_prefixed_and_mapped(site):
    names = ["files.read", "x" * 70, "x" * 71, "读", "写", "left out"]
    env = {"TOOLS": json.dumps(names)}
    agent = obedient(
        site.plain(env=env, prefix="a_", tools=lambda tool: tool.name != "left out"),
        site.plain(env=env, tools=["files.read"]),
    )
    async with Runner(agent) as runner:
        await ask(runner)
        offered = list(agent.model.offered)
        assert (offered[0], offered[-1]) == ("a_files_read", "files_read")
        assert await ask(runner, *map(call, offered)) == [*names[:-1], "files.read"]


@pytest.mark.parametrize(
    ("flaws", "options", "error"),
    [
        ([], {"tools": ["akt"]}, "no tool named 'akt': choose among .*'act'"),
        ([], {"env": {"TOOLS": '["a.b", "a/b"]'}}, "'a.b' and 'a/b' .* both be a_b"),
        (["circular"], {}, "pages go round in a circle"),
    ],
)
async def test_an_unusable_list(site, mcp, flaws, options, error):
    async with Runner(obedient(site.plain(*flaws, **options))) as runner:
        with pytest.raises(mcp.MCPServerError, match=error):
            await ask(runner)


async def test_each_shape_of_answer(site):
    def text(words):
        return {"type": "text", "text": words}

    def gives(*content, **rest):
        return call("answer", result={"content": content, **rest})

    link = {"type": "resource_link", "uri": "file:///a", "name": "a"}
    page = {"type": "resource", "resource": {"uri": "file:///b", "text": "b"}}
    blob = {"type": "resource", "resource": {"uri": "file:///c", "blob": "YQ=="}}
    async with Runner(obedient(site.plain(env={"TOKEN": SECRET, "DEBUG": "1"}))) as runner:
        assert await ask(
            runner,
            gives(),
            gives(text("one"), text("two\u2028")),
            gives(text('{"result": 1}'), structuredContent={"result": 1}),
            gives(text("Found one."), structuredContent={"id": 1}),
            gives(text("See:"), link, page, blob),
            gives(text(f"1 bad key: {SECRET}"), isError=True),
            call("answer", error={"code": -32602, "message": "needs a city"}),
        ) == [
            "",
            "one\ntwo\u2028",
            {"result": 1},
            {"data": {"id": 1}, "content": ["Found one."]},
            [
                "See:",
                link,
                {"type": "resource", "uri": "file:///b", "text": "b"},
                "[File c: application/octet-stream, 1 bytes]",
            ],
            ("TOOL_ERROR", "ToolError: 1 bad key: ***"),
            ("TOOL_ERROR", "ToolError: needs a city"),
        ]
        broken = [{"result": 5}, {"result": {"content": 5}}, {"error": {"code": 1, "message": "x"}}]
        for code, value in await ask(runner, *(call("answer", **each) for each in broken)):
            assert code == "TOOL_ERROR"
            assert "may have taken effect" in value
        [(code, _)] = await ask(runner, call("act", how="\ud800"))
        assert code == "INVALID_ARGUMENTS"
    assert len(site.notes("pid")) == 1


async def test_each_thing_arrives_once(site):
    encoded = "QUJD" * 100
    words, image = {"type": "text", "text": "hello"}, {"type": "image", "data": encoded}
    image["mimeType"] = "image/png"
    given = [
        ([words], {"content": "hello"}),
        ([words], {"text": "hello", "size": 5}),
        ([image], {"content": [image]}),
        ([image], {"width": 3, "png": encoded}),
        ([{**image, "data": "no!"}], None),
    ]
    calls = [call("answer", result={"content": c, "structuredContent": s}) for c, s in given]
    async with Runner(obedient(site.plain())) as runner:
        found = await results(runner, (await runner.run(message(*calls))).id)
    label = "[Image: image/png, 300 bytes]"
    assert [each.value for each in found] == [
        "hello",
        {"text": "hello", "size": 5},
        [label],
        {"data": {"width": 3, "png": "(in the content)"}, "content": [label]},
        "[Left out here, because it is not valid base64: image (image/png)]",
    ]
    assert found[2].parts == found[3].parts == (Image(b"ABC" * 100),)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_detached_call_is_cancelled_and_keeps_its_id(site, store, replay):
    agent = scripted(call("wait"), "done", tools=[site.plain(replay=replay)])
    async with Runner(agent, store=store) as runner, runner.start("go") as run:
        await site.noted("tools/call")
    assert len(site.notes("notifications/cancelled")) == 1
    async with Runner(agent, store=store) as runner, runner.resume(run.id) as run:
        if replay:
            await site.noted("tools/call", 2)
        else:
            await run.wait()
    ids = [params["_meta"]["trioagent/call_id"] for (params,) in site.notes("tools/call")]
    assert ids == [run.record.receipts[0].call_id] * (1 + replay)


@pytest.mark.parametrize(
    ("flaws", "how", "cause"),
    [
        ([], "die", "it exited with code 1, after writing: out of memory"),
        pytest.param(["parent"], "die", "it exited with code 1", marks=pytest.mark.slow),
        pytest.param([], "close", "it closed its stdin or stdout", marks=pytest.mark.slow),
        pytest.param([], "flood", "over 64 MiB", marks=pytest.mark.slow),
    ],
)
async def test_a_lost_server_is_started_again(site, flaws, how, cause):
    async with Runner(obedient(site.plain(*flaws)), grace=0.5) as runner:
        (code, text), after = await ask(runner, call("act", how=how), call("act"))
    assert (code, after) == ("TOOL_ERROR", "act")
    assert cause in text
    assert "may have taken effect" in text
    await site.emptied()


@pytest.mark.slow
async def test_a_server_that_hangs_in_a_call_is_replaced(site):
    async with Runner(obedient(site.plain(timeout=1, connect_timeout=2))) as runner:
        (code, _), after = await ask(runner, call("act", how="hang"), call("act"))
        assert (code, after) == ("TOOL_TIMEOUT", "act")
        assert len(site.living()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("step", ["initialize", "tools-list"])
async def test_a_hang_fails_the_run_and_it_resumes(site, mcp, step):
    (site.folder / f"hang-{step}").touch()
    async with Runner(obedient(site.plain(connect_timeout=2))) as runner:
        with pytest.raises(mcp.MCPServerError, match=r"within 2 s: .* raise connect_timeout"):
            await ask(runner, call("act"))
        [record] = await runner.runs(status="failed")
        (site.folder / f"hang-{step}").unlink()
        assert receipts(await finish(runner, record.id)) == [("act", "completed")]
    await site.emptied()


async def test_a_server_that_stops_reading_holds_up_no_stop(site):
    calls = [call("act", how="hang", padding="x" * 200_000)] * 3
    async with Runner(scripted(calls, tools=[site.plain()]), grace=0.5) as runner:
        async with runner.start("go") as run:
            await site.noted("tools/call")
    assert receipts(run.record) == [("act", "cancelled")] * 3
    await site.emptied()


@pytest.mark.parametrize("grace", [0.01, 0.6])
@pytest.mark.parametrize("flaws", [["parent"], ["parent", "stubborn"]], ids=" ".join)
async def test_no_process_is_left(site, flaws, grace):
    async with Runner(obedient(site.plain(*flaws)), grace=grace) as runner:
        await ask(runner)
        assert len(site.living()) == 2
    if grace < 0.1:
        await eventually(lambda: not site.living())
    else:
        await site.emptied()
        assert len(site.notes("term")) == ("stubborn" in flaws)


async def test_a_cancel_during_the_connect_leaves_no_process(site):
    (site.folder / "hang-initialize").touch()
    with trio.CancelScope() as scope:
        async with Runner(obedient(site.plain("parent", "stubborn")), grace=0.5) as runner:
            async with runner.start(message()) as run:
                await site.noted("initialize")
                scope.cancel()
                await run.wait()
    assert run.record.status == "detached"
    await site.emptied()


async def test_a_cancel_at_each_early_step_leaves_no_process(site, monkeypatch):
    started, open_process = [], trio.lowlevel.open_process

    async def watched(*args, **options):
        started.append(await open_process(*args, **options))
        return started[-1]

    monkeypatch.setattr(trio.lowlevel, "open_process", watched)
    toolset = site.plain()
    for steps in range(20):
        with trio.CancelScope() as scope:
            async with toolset, trio.open_nursery() as nursery:
                nursery.start_soon(toolset.get_tools, None)
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                scope.cancel()
    assert started
    assert all(process.returncode is not None for process in started)


async def test_a_server_that_exits_at_the_probe_gets_the_old_handshake(site):
    async with Runner(obedient(site.plain("strict"))) as runner:
        assert await ask(runner, call("act")) == ["act"]


async def test_stderr_is_logged_and_blocks_nothing(site, caplog):
    async with Runner(obedient(site.plain(name="noisy"))) as runner:
        assert await ask(runner, call("act", how="chatter")) == ["act"]
    lines = [r.getMessage() for r in caplog.records if r.name == "trioagent.mcp.stderr"]
    assert len(lines) == 302
    assert {"noisy: not JSON", "noisy: \ufffd no line break"} < set(lines)


async def test_a_crash_is_quoted_without_its_secrets(site, mcp, caplog):
    toolset = site.plain("crash", f"--key={SECRET}", env={"TOKEN": SECRET})
    async with Runner(obedient(toolset)) as runner:
        with pytest.raises(mcp.MCPServerError, match=r"code 1, .*log in with \*\*\*") as caught:
            await ask(runner)
    assert "cannot log in" in caplog.text
    assert SECRET not in f"{caught.value!r} {toolset!r} {caplog.text}"


async def test_the_server_inherits_few_variables(site, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    async with Runner(obedient(site.plain(env={"GIVEN": "1"}))) as runner:
        [names] = await ask(runner, call("act", how="environment"))
    assert {"GIVEN", "PATH", "OPENAI_API_KEY"} & set(names.split()) == {"GIVEN", "PATH"}


async def test_a_missing_program_or_folder_names_itself(mcp, tmp_path):
    missing = tmp_path / "not here"
    for command, cwd in [([missing], None), (PROGRAM, missing)]:
        async with Runner(obedient(mcp.MCPToolset.stdio(command, cwd=cwd))) as runner:
            with pytest.raises(mcp.MCPServerError, match=r"cannot be started .*not here"):
                await ask(runner)


def test_bad_settings_are_refused_at_once(mcp):
    stdio, http, url = mcp.MCPToolset.stdio, mcp.MCPToolset.http, "http://127.0.0.1/mcp"
    for make, error in [
        (lambda: mcp.MCPToolset(url), "MCPToolset.http"),
        (lambda: stdio("python server.py"), "pass a list"),
        (lambda: stdio(PROGRAM, env={"TOKEN": None}), "TOKEN.* must be a string"),
        (lambda: stdio(PROGRAM, tools="act"), "must be a list"),
        (lambda: stdio(PROGRAM, prefix="a.b"), "a prefix is"),
        (lambda: stdio(PROGRAM, timeout=0), "positive"),
        (lambda: stdio(PROGRAM, connect_timeout=0), "positive"),
        (lambda: stdio(PROGRAM, replays=False), "replays"),
        (lambda: http("127.0.0.1/mcp"), "malformed"),
        (lambda: http(f"http://me:{SECRET}/x@127.0.0.1/mcp"), "malformed"),
        (lambda: http(url, headers={"Key": f"{SECRET}\nx"}), "one line"),
        (lambda: http(url, headers={f"Key: {SECRET}": ""}), "malformed"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error) as caught:
            make()
        assert SECRET not in str(caught.value)
        assert caught.value.__context__ is None


def test_the_package_is_an_extra():
    program = "import sys, trioagent; assert 'mcp' not in sys.modules; sys.modules['mcp'] = None"
    command = [sys.executable, "-c", f"{program}; import trioagent.mcp"]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert errors.endswith("trioagent.mcp needs the mcp extra: pip install 'trioagent[mcp]'\n")


async def test_a_model_sees_only_max_result_chars_and_the_store_keeps_all(site):
    asked = call("answer", result={"content": [{"type": "text", "text": "x" * 5000}]})
    model = ScriptedModel(lambda request: request.messages[-1].value if request.step else asked)
    agent = Agent("agent", model=model, tools=[site.plain(max_result_chars=200)])
    async with Runner(agent) as runner:
        record = await runner.run("go")
        [(_, events)] = await runner.tree(record.id)
    assert len(record.text) <= 200
    assert "characters are left out" in record.text
    assert [event.value for event in events if isinstance(event, ToolResult)] == ["x" * 5000]
