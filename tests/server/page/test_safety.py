"""The page does only what a person has read and meant, with the very values, and only once."""

import pytest

from tests.server.page.driving import expect, press, reaches, say
from tests.server.page.timing import hold_guard, pass_time
from tests.support.basics import scripted
from trioagent import Deferred, ToolContext, tool
from trioagent.testing import call

pytestmark = pytest.mark.slow


def lose_response(page, path):
    """Let the next such request reach the server, and cut the connection before its response."""

    def lose(route):
        route.fetch()
        route.abort("connectionreset")

    page.route(f"**/{path}", lose, times=1)


def paying(paid, *amounts):
    @tool(confirm=True)
    async def pay(amount: int):
        paid.append(amount)

    calls = [call("pay", amount=amount) for amount in amounts]
    return scripted(["So that the chat scrolls.\n\n" * 40, *calls], "done", tools=[pay])


def test_a_press_answers_only_the_question_that_was_read(visit):
    paid = []
    page, _ = visit(paying(paid, 1, 2, 3))
    hold_guard(page)
    say(page)

    def rests_with(cards):
        """Wait until nothing on the page is left to move."""
        expect(page.locator(".question")).to_have_count(cards)
        expect(page.locator(".call .badge", has_text="completed")).to_have_count(3 - cards)
        reaches(page, "waiting")

    def button_of(amount, name="Approve"):
        card = page.locator(".question", has_text=f'"amount": {amount}')
        return card.get_by_role("button", name=name)

    def is_taken(action, *args, **options):
        page.evaluate("window.pressed = null")
        action(*args, **options)
        return page.evaluate("pressed !== null")

    # A card that has just appeared takes neither a click nor a key.
    rests_with(3)
    pass_time(page, 599)
    assert not is_taken(button_of(3).click, force=True)
    assert not is_taken(button_of(3).press, "Enter")
    pass_time(page, 1)
    box = button_of(3).bounding_box()
    point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    assert is_taken(page.mouse.click, *point)

    # Another card slides under the pointer. It takes no click for longer, and no double click ever.
    rests_with(2)
    assert button_of(2).bounding_box() == pytest.approx(box, abs=2)
    pass_time(page, 1499)
    assert not is_taken(page.mouse.click, *point)
    pass_time(page, 1)
    expect(button_of(2)).to_be_enabled()
    page.mouse.down(click_count=2)
    assert not is_taken(page.mouse.up, click_count=2)

    # A key that is held down presses once, wherever the focus goes.
    button_of(1).focus()
    assert is_taken(page.keyboard.down, "Enter")
    rests_with(1)
    pass_time(page, 1500)
    button_of(2).focus()
    assert not is_taken(page.keyboard.down, "Enter")
    page.keyboard.up("Enter")

    # A phone's keyboard may submit a form by a key that has no name.
    page.get_by_label("Reason to decline pay").fill("too much")
    unnamed = {"type": "keyDown", "key": "Unidentified", "text": "\r"}
    devtools = page.context.new_cdp_session(page)
    assert not is_taken(devtools.send, "Input.dispatchKeyEvent", unnamed)

    button_of(2, "Decline").press("Enter")
    reaches(page, "completed")
    assert paid == [3, 1]


def test_numbers_are_exact_and_no_character_hides(visit):
    account, got = 1234567890123456789, []

    @tool(confirm=True)
    async def pay(account: int, rate: float, to: str, ctx: ToolContext):
        ctx.state["account"] = account
        return {"account": account}

    async def ask(ctx: ToolContext):
        for key in range(len(typed)):
            answer = await ctx.ask(f"Question {key}", key=str(key))
            got[key : key + 1] = [answer]

    typed = {
        "9400111899223197428490": 9400111899223197428490,
        '{"id": 9400111899223197428490, "price": 2.50}': {
            "id": 9400111899223197428490,
            "price": 2.5,
        },
        "1.10": "1.10",
        "[0.12345678901234567890123]": "[0.12345678901234567890123]",
    }
    to = "ann\u202e321\u200b \u05d0\u05d1 100 200"
    paying = call("pay", account=account, rate=2.0, to=to)
    page, _ = visit(scripted(paying, call("ask"), "done", tools=[pay, ask]))
    say(page)
    card = page.locator(".question")
    expect(card).to_contain_text(f'"account": {account}, "rate": 2.0,')
    expect(card.locator("mark")).to_have_text(["\\u202e", "\\u200b"])
    expect(card).to_contain_text("This has invisible characters")
    lefts = card.locator(".literal").last.evaluate(
        """({ lastChild: text }) => ["100", "200"].map((digits) => {
          const range = new Range();
          range.setStart(text, text.data.indexOf(digits));
          range.setEnd(text, text.data.indexOf(digits) + 3);
          return range.getBoundingClientRect().left;
        })"""
    )
    assert lefts[0] < lefts[1]
    press(page, "Approve")

    for key, text in enumerate(typed):
        expect(card).to_contain_text(f"Question {key}")
        page.get_by_label("Answer for ask").fill(text)
        press(page, "Answer")
    reaches(page, "completed")
    assert got == list(typed.values())
    expect(page.locator("#state dd")).to_have_text(str(account))
    expect(page.locator(".call summary").first).to_contain_text(f"account={account}")
    expect(page.locator(".call dd").nth(1)).to_contain_text(str(account))


def test_a_message_whose_response_is_lost_starts_one_run(visit):
    page, served = visit(scripted("hello"))
    message = page.get_by_label("Message", exact=True)

    def send_and_lose(text):
        # Until the route is lifted, the page cannot find out for itself what became of the message.
        page.route("**/runs/run_*", lambda route: route.abort())
        lose_response(page, "runs")
        say(page, text)
        expect(page.get_by_role("alert")).to_contain_text("Your message may not have arrived.")
        expect(message).to_have_value(text)

    # The page is told that there is no such run yet, so it sends the message again.
    send_and_lose("one")
    expect(page.locator("#conversations .badge")).to_have_text("completed")
    page.route("**/runs/run_*", lambda route: route.fulfill(status=404))
    message.press("Enter")
    expect(page.locator("#scroller .text")).to_have_text(["one", "hello"])
    page.unroute("**/runs/run_*")
    reaches(page, "completed")

    send_and_lose("two")
    page.reload()
    expect(message).to_have_value("two")
    page.unroute("**/runs/run_*")
    message.press("Enter")
    expect(message).to_have_value("")
    expect(page.locator("#scroller .text")).to_have_text(["one", "hello", "two", "hello"])
    assert len(served.run(served.runner.runs)) == 2


def test_an_answer_whose_response_is_lost_does_not_answer_the_next_asking(visit):
    answers = []

    async def interview(ctx: ToolContext):
        answers.append(ctx.answer)
        return Deferred(f"Question {len(answers)}", call_again=True)

    page, served = visit(scripted(call("interview"), tools=[interview]))
    say(page)
    reaches(page, "waiting")
    page.get_by_label("Answer for interview").fill("yes")

    # The polls fail too, so the first card stays on show.
    page.route("**/runs?*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    lose_response(page, "resume")
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("Your answer may not have arrived.")
    assert served.last_event(served.record().id).status == "waiting"
    assert served.record().questions[0].details == "Question 2"
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("The answer was not taken.")

    page.unroute("**/runs?*")
    expect(page.locator(".question")).to_contain_text("Question 2")
    expect(page.get_by_label("Answer for interview")).to_have_value("")
    expect(page.get_by_role("alert")).to_contain_text("The answer was not taken.")
    assert answers == [None, "yes"]


def test_a_failure_stays_in_the_chat_and_a_lost_resume_is_not_repeated(visit):
    agent = scripted(42)
    page, served = visit(agent)
    page.goto(f"{served.url}#run=nothing")
    expect(page.get_by_role("alert")).to_contain_text("This server has no such run.")
    say(page)
    reaches(page, "failed")
    expect(page.locator(".failure")).to_contain_text("a scripted reply holds strings")
    expect(page.locator("#problem")).to_be_empty()

    page.route("**/runs?*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    lose_response(page, "resume")
    press(page, "Resume")
    expect(page.get_by_role("alert")).to_contain_text("The resume may not have arrived.")
    assert served.last_event(served.record().id).status == "failed"
    press(page, "Resume")
    expect(page.get_by_role("alert")).to_contain_text("It has been resumed since.")
    assert len(agent.model.requests) == 2
    page.unroute("**/runs?*")

    say(page, "again")
    expect(page.get_by_role("dialog")).to_contain_text("Abort the failed run?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert served.record().status == "failed"
    say(page, "again")
    press(page, "Abort it and send")
    expect(page.locator(".failure")).to_contain_text(["a scripted reply holds strings"] * 3)
    assert [run.status for run in served.run(served.runner.runs)] == ["aborted", "failed"]
