"""The page shows a run and controls it: its chat, its questions, its timeline and its effects."""

import base64
import re
import time

import pytest
import trio

from tests.server.page.driving import MARKUP, expect, nested, press, reaches, row, say
from tests.support import graph_apps
from tests.support.basics import Gate, Stalling, scripted
from tests.support.cited import cited_agent
from tests.support.shop import Shop
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    CallStream,
    Deferred,
    Detach,
    File,
    Image,
    ModelReply,
    Parallel,
    ToolCall,
    ToolContext,
    tool,
)
from trioagent.testing import call

pytestmark = pytest.mark.slow


def test_a_results_picture_is_shown_and_its_file_is_saved(visit):
    pixel = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")

    @tool
    async def look():
        return [Image(pixel, "image/gif"), File(MARKUP.encode(), "text/html", name="a.html")]

    page, _ = visit(scripted(call("look"), "Seen.", tools=[look]))
    say(page)
    reaches(page, "completed")
    page.locator("#messages .call summary").click()
    press(page, "Show image/gif")
    expect(page.locator("#messages .media img")).to_have_js_property("naturalWidth", 1)
    with page.expect_download() as saving:
        press(page, "Save a.html")
    assert saving.value.path().read_text() == MARKUP
    row(page, "look").locator("summary").click()
    expect(row(page, "look").locator("img")).to_have_js_property("naturalWidth", 1)


def test_a_reply_streams_and_survives_a_reload_and_a_stop(visit):
    model = Stalling("Once ", "upon")
    page, served = visit(Agent("teller", model=model))
    say(page)
    for is_reloaded in (False, True):
        if is_reloaded:
            page.reload()
        expect(page.locator("#drafts .text")).to_have_text("Once upon")
        expect(page.locator("#drafts h3")).to_have_text("teller")
        expect(row(page, "model").locator(".bar")).to_have_attribute("data-state", "live")
    reaches(page, "running")
    assert len(model.requests) == 1

    press(page, "Stop")
    reaches(page, "aborted")
    expect(page.locator("#scroller .text")).to_have_text(["go", "Once upon"])
    expect(row(page, "model").locator(".badge")).to_have_text(["interrupted"])
    expect(row(page, "Abort").locator(".flag")).to_have_text("stopped from the page")
    assert served.record().reason == Abort("stopped from the page")


def test_the_timeline_shows_a_nested_run_and_a_rest_does_not_squash_it(visit, gate, monkeypatch):
    page, served = visit(nested(gate))
    say(page)
    expect(row(page, "gate").locator(".bar")).to_have_attribute("data-state", "live")
    press(page, "Detach")
    reaches(page, "detached")
    expect(page.locator("#timeline .name b")).to_have_text(
        ["shop", "model", "warehouse", "warehouse", "model", "gate", "Detach"]
    )
    expect(row(page, "gate").locator(".badge")).to_have_text("cancelled")
    bar, line = (row(page, "gate").locator(part).bounding_box() for part in (".bar", ".line"))
    assert bar["x"] < line["x"] < bar["x"] + bar["width"] + 2

    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3 * 86400)
    served.do(gate.open)
    press(page, "Resume")
    reaches(page, "completed")
    expect(row(page, "gate").locator(".badge")).to_have_text("completed")
    expect(row(page, "gate").locator(".bar")).to_have_count(2)
    expect(page.locator(".pause")).to_have_text("+3 d")
    track = row(page, "shop").locator(".track").bounding_box()
    widths = [bar.bounding_box()["width"] for bar in row(page, "shop").locator(".bar").all()]
    assert sum(widths) > 0.85 * track["width"]


def test_only_closing_its_tab_detaches_a_run(visit, gate, agent):
    page, served = visit(agent)
    keep_running = page.get_by_label("Keep running")

    def begin():
        say(page)
        expect(page).to_have_url(re.compile("session="))
        page.get_by_role("link", name="New chat").click()
        return served.run(served.runner.runs)[-1]

    keep_running.check()
    page.reload()
    unattended = begin()
    assert unattended.linger is None
    keep_running.uncheck()
    hidden = begin()

    # The tab keeps asking for a run that is not on show, after a reload and with no timer firing.
    page.add_init_script("window.setTimeout = window.setInterval = () => 0; window.linger = 0.2")
    page.reload()
    for _ in range(2):
        page.wait_for_event("request", lambda sent: sent.url.endswith(f"/runs/{hidden.id}"))

    closed = begin()
    page.close()
    assert served.last_event(closed.id).reason == Detach("its client disconnected")
    statuses = [run.status for run in served.run(served.runner.runs)]
    assert statuses == ["running", "running", "detached"]


def test_questions_are_answered_one_by_one(visit):
    paid = []

    @tool(confirm=True)
    async def pay(amount: int):
        paid.append(amount)

    async def quote():
        return Deferred("What does it cost?")

    calls = [call("pay", amount=1), call("pay", amount=2), call("quote")]
    agent = scripted(calls, "done", tools=[pay, quote])
    page, _ = visit(agent)
    say(page)
    reaches(page, "waiting")
    expect(row(page, "pay").locator(".bar")).to_have_count(0)
    page.get_by_label("Answer for quote").fill('{"price": 3}')
    for amount, choice, left in [(1, "Approve", 2), (2, "Decline", 1)]:
        press(page.locator(".question", has_text=f'"amount": {amount}'), choice)
        expect(page.locator(".question")).to_have_count(left)
    press(page, "Answer")
    reaches(page, "completed")
    assert paid == [1]
    assert agent.model.requests[-1].messages[-1].value == {"price": 3}
    expect(page.locator(".call .badge")).to_have_text(["completed", "declined", "completed"])
    expect(page.locator(".row.wait .badge")).to_have_text(["approved", "declined", "answered"])
    assert [one.locator(".bar").count() for one in page.locator(".row.tool").all()] == [1, 0, 1]


def test_a_nested_runs_question_is_asked_in_the_chat(visit):
    gate = Gate(confirm=True)
    page, served = visit(nested(gate))
    served.do(gate.open)
    say(page)
    reaches(page, "waiting")
    press(page, "Approve")
    reaches(page, "completed")
    expect(row(page, "warehouse").locator(".bar")).to_have_count(4)
    expect(row(page, "gate").locator(".bar")).to_have_count(1)


def test_a_reload_leaves_a_tool_running_and_a_stop_at_rest_is_no_attempt(visit, gate, agent):
    page, served = visit(agent)
    say(page)
    served.run(gate.entered)
    reaches(page, "running")
    page.reload()
    expect(page.locator(".call .badge")).to_have_text("running")
    assert gate.reasons == []
    press(page, "Detach")
    reaches(page, "detached")
    press(page, "Stop")
    reaches(page, "aborted")
    expect(page.locator(".row.stop .name")).to_have_text(["Detach", "Abort"])
    expect(page.locator("#timeline .bar")).to_have_count(3)
    expect(row(page, "gate").locator(".badge")).to_have_text("cancelled")
    assert len(gate.attempts) == 1


def test_parallel_speakers_stream_apart(visit):
    agents = [Agent(name, model=Stalling(f"I am {name}")) for name in ("left", "right")]
    page, _ = visit(Parallel("both", agents))
    say(page)
    for name in ("left", "right"):
        expect(page.locator(".draft", has_text=f"I am {name}").locator("h3")).to_have_text(name)
    expect(row(page, "model").locator('.bar[data-state="live"]')).to_have_count(2)


def test_arguments_and_a_nested_runs_words_are_shown_as_they_come(visit):
    class Writing:
        async def generate(self, request, emit):
            stream = CallStream(emit, "warehouse")
            stream.write('{"request": "pa')
            await written.wait()
            stream.write('ck"}')
            return ModelReply([ToolCall(id=stream.id, name="warehouse", args={"request": "pack"})])

    written, inner = trio.Event(), Agent("warehouse", model=Stalling("Packing ", "it"))
    page, served = visit(Agent("shop", model=Writing(), tools=[AgentTool(inner)]))
    say(page)
    expect(page.locator("#drafts .call code")).to_have_text('warehouse({"request": "pa)')
    served.do(written.set)
    for is_reloaded in (False, True):
        if is_reloaded:
            page.reload()
        expect(page.locator("#messages .call small")).to_have_text("warehouse: Packing it")
        expect(page.locator("#drafts")).to_be_empty()


def test_markup_is_shown_as_text(visit):
    async def note(text: str, ctx: ToolContext):
        ctx.state[text] = text
        return text

    page, _ = visit(scripted(call("note", text=MARKUP), MARKUP, tools=[note]))
    say(page, MARKUP)
    reaches(page, "completed")
    expect(page.locator("#scroller .text")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#state :is(dt, dd)")).to_have_text([MARKUP, MARKUP])
    expect(page.locator(".gist")).to_have_text(MARKUP)
    expect(page.locator("main img, nav .list img, header img")).to_have_count(0)


def test_a_chat_goes_on_in_its_session_and_the_list_leads_back_to_it(visit):
    page, _ = visit(scripted("hello"))
    for number, text, turns in [(1, "one", 1), (1, "two", 2), (2, "three", 1)]:
        if text == "three":
            page.get_by_role("link", name="New chat").click()
            reaches(page, "")
        say(page, text)
        expect(page.locator(".turn")).to_have_count(turns)
        expect(page.locator("#conversations a")).to_have_count(number)
        expect(page.locator("#conversations a").first).to_have_attribute("aria-current", "true")
        reaches(page, "completed")
    expect(page.locator("#scroller .text")).to_have_text(["three", "hello"])
    page.locator("#conversations a").nth(1).click()
    expect(page.locator("#scroller .text")).to_have_text(["one", "hello", "two", "hello"])


def test_it_asks_for_the_token_and_works_under_a_prefix(visit):
    page, _ = visit(scripted("hello"), prefix="/agents/shop", token="open-sesame-0123456789")
    urls = []
    page.on("request", lambda sent: urls.append(sent.url))
    page.get_by_label("Token", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("refused")
    page.get_by_label("Token", exact=True).fill("open-sesame-0123456789")
    page.keyboard.press("Enter")
    say(page)
    reaches(page, "completed")
    page.reload()
    reaches(page, "completed")
    assert not [url for url in [*urls, page.url] if "sesame" in url]


def test_it_works_by_keyboard_on_a_narrow_dark_screen(visit):
    page, _ = visit(nested(Gate()))
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#message")).to_be_focused()
    page.keyboard.insert_text("long" * 30)
    page.keyboard.press("Enter")
    expect(page.locator("#activity")).to_contain_text("Running warehouse")

    def tab_to(locator, key):
        for _ in range(20):
            page.keyboard.press(key)
            if locator.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"{key} does not lead to {locator}")

    assert page.evaluate("document.documentElement.scrollWidth") == 340
    tab_to(page.locator("#toggle-inspector"), "Shift+Tab")
    expect(row(page, "gate")).to_be_visible()
    tab_to(row(page, "gate").locator("summary"), "Tab")
    tab_to(page.locator("#detach"), "Shift+Tab")
    expect(page.locator("#resume")).to_be_focused()
    expect(row(page, "gate").locator("dl")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(\d\d, "))


def test_a_live_run_is_answered_and_a_decline_has_its_reason(visit, gate):
    got = []

    async def choose(ctx: ToolContext):
        got.append(await ctx.ask(MARKUP, timeout=3600))

    @tool(confirm=True)
    async def pay(amount: int, currency: str = "JPY"):
        got.append("paid")

    calls = [call("choose"), call("pay", amount=900), call("gate")]
    agent = scripted(calls, "done", tools=[choose, pay, gate.tool])
    page, served = visit(agent)
    say(page)
    expect(page.locator(".question", has_text=MARKUP)).to_contain_text("It expires at")
    expect(page.locator(".question", has_text="Run pay?")).to_contain_text('"currency": "JPY"')
    page.get_by_label("Reason to decline pay").fill("not in yen")
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_count(1)
    page.get_by_label("Answer for choose").fill("7")
    press(page, "Answer")
    expect(page.locator(".call .badge")).to_have_text(["completed", "declined", "running"])
    served.do(gate.open)
    reaches(page, "completed")
    assert got == [7]
    assert "not in yen" in agent.model.requests[-1].messages[-2].value


def test_a_sleeping_run_and_its_effects_are_shown_and_undone(visit):
    shop = Shop()
    shop.fail_in("undo hold", ConnectionError(MARKUP), times=10**6)
    shop.fail_in("undo charge", times=10**6)

    async def nap(ctx: ToolContext):
        await ctx.sleep(86400)

    tools = [shop.effect("hold"), shop.effect("charge"), nap]
    page, served = visit(scripted(call("hold"), call("charge"), call("nap"), tools=tools))
    say(page)
    reaches(page, "asleep")
    expect(page.locator("#conversations .badge")).to_have_text("asleep")
    expect(page.locator(".note")).to_contain_text("Sleeps until")
    expect(row(page, "sleep").locator(".badge")).to_have_text("asleep")
    expect(page.locator("#effects .badge")).to_have_text(["done", "done"])
    expect(page.locator("#try-undos")).to_be_hidden()
    expect(row(page, "nap").locator(".bar")).to_have_attribute("data-state", "done")

    press(page, "Stop")
    reaches(page, "aborted")
    expect(page.locator("#effects .badge")).to_have_text(["undo due", "undo due"])
    expect(row(page, "nap").locator(".bar")).to_have_attribute("data-state", "done")
    hold = page.locator('#effects [data-name="hold"]')
    expect(hold.locator("summary small")).to_contain_text(MARKUP)
    with page.expect_response("**/try-undos") as tried:
        press(page, "Try the undos now")
    assert tried.value.ok
    expect(page.get_by_role("alert")).to_contain_text("It is still due")
    expect(page.locator(".note.due")).to_contain_text("still to be undone")
    hold.locator("summary").click()
    press(hold, "Dismiss the undo")
    expect(page.get_by_role("dialog")).to_contain_text("hold {")
    press(page, "Give it up")
    expect(page.locator("#effects .badge")).to_have_text(["done", "undo due"])
    served.do(shop.troubles.clear)
    served.run(served.runner.try_undos, served.record().id)
    expect(page.locator("#effects .badge")).to_have_text(["done", "undone"])
    expect(page.locator(".row.effect .name b")).to_have_text(
        ["hold", "undo hold", "charge", "undo charge"]
    )
    expect(page.locator(".row.effect .badge")).to_have_text(["done", "dismissed", "undone", "done"])
    assert list(shop.standing.values()) == ["hold-it"]


def test_a_graph_shows_what_it_says_and_a_row_for_each_reply_and_call(visit):
    page, _ = visit(graph_apps.load("shop"))
    say(page, "order")
    reaches(page, "completed")
    expect(page.locator("#scroller .text")).to_have_text(
        ["order", "Got [{'paid': 5}].", "All done."]
    )
    expect(page.locator("#timeline .name b")).to_have_text(["shop", "model", "pay", "model"])
    expect(page.locator(".call .badge")).to_have_text("completed")

    say(page, "key")
    expect(page.locator(".question h3")).to_have_text("shop asks you to sign in")
    reaches(page, "waiting")
    page.locator(".question input[type=password]").fill("sesame")
    press(page, "Answer")
    expect(page.locator("#scroller .text").last).to_have_text("The key has 6 letters.")


def test_a_graph_that_is_a_tool_asks_in_its_own_words(visit):
    page, _ = visit(graph_apps.load("clerk"))
    say(page)
    expect(page.locator(".question h3")).to_have_text("paint asks for input")
    expect(page.locator(".question .text")).to_have_text("Which colour?")
    reaches(page, "waiting")
    expect(row(page, "paint").locator(".bar")).to_have_attribute("data-state", "done")
    page.get_by_label("Answer for paint").fill("red")
    press(page, "Answer")
    reaches(page, "completed")
    expect(page.locator("#timeline .name b")).to_have_text(
        ["clerk", "model", "paint", "question", "model"]
    )
    expect(row(page, "paint").locator(".bar")).to_have_count(2)


def test_a_cut_reply_is_marked_and_only_a_web_address_is_a_link(visit):
    page, _ = visit(cited_agent())
    say(page)
    reaches(page, "completed")
    answer = page.locator("#messages article").last
    expect(answer.locator(".badge")).to_have_text("cut off")
    expect(answer.locator(".model")).to_have_text("desk-v1")
    expect(answer).to_contain_text("Cut off at the token limit.")
    expect(answer.get_by_role("listitem")).to_have_text(
        ["Coffee example.com", re.compile(r"<b>Milk</b>.* javascript:alert\(1\)")]
    )
    expect(answer.locator("a")).to_have_attribute("href", "https://example.com/coffee")
    expect(page.locator("#facts")).to_have_text(
        "2 runs · 3 model calls · 360 tokens (180 read from a cache, 90 written to a cache, "
        "45 reasoning)"
    )
    expect(page.locator('.row.model .bar[data-state="cut"]')).to_have_count(1)
    expect(page.locator(".row.model .tokens")).to_have_text(["100 in · 20 out"] * 3)
