"""The page finds conversations, and follows one through other tabs, turns and servers."""

import re

import pytest
import trio

from tests.server.page.driving import expect, press, reaches, row, say, serving
from tests.support.basics import Stalling
from trioagent import Agent, ModelError, ModelReply, Text, tool
from trioagent.testing import ScriptedModel, call

pytestmark = pytest.mark.slow

ANSWER = """## Plan

1. **one**
2. `two`

123456789) is the account
007) is the branch, and 2*3*4 the sum

- [safe](https://example.com/a), [unsafe](javascript:alert(1)), [near](/runs)

![cat](https://example.com/cat.png) <img src="https://example.com/dog.png"> &lt;i&gt;

```html
<b>code</b>

more
```

| Item | Cents |
|---|--:|
| tea | 12345678901234567890 |

The end."""


def desk():
    """An agent that waits for a message with "pay" in it, fails at "break", and else says hello."""

    @tool(confirm=True)
    async def pay():
        return "paid"

    def reply(request):
        said = getattr(request.messages[-1], "text", "")
        return call("pay") if "pay" in said else 42 if "break" in said else "hello"

    return Agent("desk", model=ScriptedModel(reply), tools=[pay])


def test_conversations_are_found_and_each_keeps_its_draft(visit):
    page, served = visit(desk())

    async def fill():
        await served.runner.run("please pay", session="a", user="ann")
        with pytest.raises(ModelError):
            await served.runner.run("please break", session="b", user="bob")
        for number in range(55):
            await served.runner.run(f"question {number}", session=f"s{number}", user="cy")
        await served.runner.run("about a teapot", session="s3", user="cy")

    served.run(fill)
    page.reload()
    gists, message = page.locator(".gist"), page.get_by_label("Message", exact=True)
    expect(gists).to_have_count(50)
    assert gists.all_inner_texts()[:3] == ["please break", "please pay", "question 3"]
    expect(page.locator(".who").first).to_have_text("bob")
    press(page, "Show more")
    expect(gists).to_have_count(57)

    page.get_by_label("Filter by status").select_option("needs_person")
    expect(gists).to_have_text(["please break", "please pay"])
    page.get_by_label("Filter by status").select_option("waiting")
    expect(gists).to_have_text(["please pay"])
    gists.click()
    reaches(page, "waiting")
    message.fill("for ann")

    page.get_by_label("Filter by status").select_option("")
    page.get_by_label("Search conversations").fill("teapot")
    expect(gists).to_have_text(["question 3"])
    gists.click()
    reaches(page, "completed")
    expect(message).to_have_value("")
    page.go_back()
    expect(message).to_have_value("for ann")
    page.reload()
    expect(message).to_have_value("for ann")


def test_an_earlier_turn_and_a_second_tab_follow_the_session(visit):
    page, served = visit(desk())
    say(page, "first")
    reaches(page, "completed")
    other = page.context.new_page()
    other.goto(f"{served.url}#run={served.record().id}")
    expect(other.locator(".turn[aria-current] .user .text")).to_have_text("first")

    page.get_by_label("Keep running").check()
    say(page, "now pay")
    reaches(other, "waiting")
    expect(other.locator(".turn[aria-current] .user .text")).to_have_text("first")
    expect(other.locator("#turn")).to_have_text("Turn 1 of 2")
    expect(other.locator("#stop")).to_be_enabled()

    # The box is the run's own, whatever the browser has since been told for new runs.
    other.evaluate("localStorage.clear()")
    other.reload()
    reaches(other, "waiting")
    expect(other.get_by_label("Keep running")).to_be_checked()
    press(other, "Approve")
    for tab in (page, other):
        expect(tab.locator("#scroller .text")).to_have_text(["first", "hello", "now pay", "hello"])
    assert served.run(served.runner.runs)[-1].linger is None
    press(other, "Go to the latest")
    expect(row(other, "pay")).to_be_visible()


def test_markdown_is_drawn_as_it_comes_and_loads_nothing(visit):
    pieces, feed = trio.open_memory_channel(1000)

    class Fed:
        async def generate(self, request, emit):
            async for piece in feed:
                emit(Text(piece))
            return ModelReply([Text(ANSWER)])

    page, served = visit(Agent("writer", model=Fed()))
    say(page)
    expect(page.locator("#activity")).to_contain_text("Thinking")
    for line in ANSWER.splitlines(keepends=True):
        served.run(pieces.send, line)
        if words := re.findall(r"Plan|two|near|more|tea|The end", line):
            expect(page.locator("#drafts")).to_contain_text(words[0])
    growing = page.locator("#drafts .markdown").inner_html()
    served.do(pieces.close)
    reaches(page, "completed")

    answer = page.locator("#messages .markdown")
    assert answer.inner_html() == growing
    items = answer.locator("ol li")
    expect(items).to_have_text(["one", "two", "is the account", "is the branch, and 2*3*4 the sum"])
    markers = items.evaluate_all("all => all.map(each => getComputedStyle(each).listStyleType)")
    assert markers == ['"1. "', '"2. "', '"123456789) "', '"007) "']
    expect(answer.locator("pre")).to_have_text("<b>code</b> more")
    expect(answer.get_by_role("cell")).to_have_text(["tea", "12345678901234567890"])
    expect(answer.locator("img, b, i")).to_have_count(0)
    expect(answer).to_contain_text('<img src="https://example.com/dog.png"> <i>')
    links = answer.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == [f"https://example.com/{name}" for name in ("a", "cat.png", "dog.png")]
    assert answer.bounding_box()["width"] > 600


def test_a_handover_reads_as_a_move_and_stop_has_a_key(visit, tmp_path):
    store = tmp_path / "runs.db"
    page, first = visit(Agent("teller", model=Stalling("Once ")), store=store)
    page.get_by_label("Keep running").check()
    say(page)
    expect(page.locator("#drafts .text")).to_have_text("Once")
    first.run(first.runner.drain)
    reaches(page, "moving")
    expect(page.locator("#activity")).to_contain_text("Moving to another server.")

    with serving(Agent("teller", model=Stalling("Twice ")), store=store):
        reaches(page, "running")
        expect(page.locator(".note .badge")).to_have_text("moved")
        expect(page.locator("#drafts .text")).to_have_text("Twice")
        page.keyboard.press("Control+.")
        reaches(page, "aborted")
