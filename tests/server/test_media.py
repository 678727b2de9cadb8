"""What the HTTP API and the command line give of a result's media."""

import base64
import json

import trio

from tests.server.serving import events_in, serving
from tests.support.basics import scripted
from trioagent import File, Image, Runner, tool
from trioagent.cli import main
from trioagent.testing import call

SHOT = Image(b"\x89PNG" * 50_000)
PAGE = File(b"<script>alert(1)</script>", "text/html\r\nx: y", name="a\x1b[2J.html")


def looker():
    look = tool(lambda: [SHOT, PAGE], name="look")
    return scripted(call("look"), "Seen.", tools=[look])


async def test_events_describe_media_and_a_route_serves_it_to_its_user():
    async with serving(Runner(looker()), user=lambda request: request.headers["who"]) as client:
        client.headers["who"] = "ann"
        response = await client.post("/runs", json={"message": "go"})
        [result] = [each for each in events_in(response.text) if each["type"] == "ToolResult"]
        assert len(response.text) < 10_000
        assert result["parts"][0] == {
            "type": "Image",
            "media_type": "image/png",
            "url": None,
            "size": 200_000,
        }

        async def fetch(part, seq=result["seq"]):
            return await client.get(f"/media/{result['run_id']}", params={"seq": seq, "part": part})

        shot, page = await fetch(0), await fetch(1)
        assert (shot.content, shot.headers["content-type"]) == (SHOT.data, "image/png")
        assert page.content == PAGE.data
        assert page.headers["content-type"] == "application/octet-stream"
        bad = [await fetch(2), await fetch(0, 1), await fetch(0, 99), await fetch(-1)]
        assert [each.status_code for each in bad] == [404, 404, 404, 400]
        client.headers["who"] = "bob"
        assert (await fetch(0)).status_code == 404


async def test_adks_clients_get_it_in_the_functions_response():
    async with serving(Runner(looker())) as client:
        await client.post("/runs", json={"message": "go", "user": "u", "session": "s"})
        events = (await client.get("/apps/agent/users/u/sessions/s")).json()["events"]
    shot, _ = events[2]["content"]["parts"][0]["functionResponse"]["parts"]
    assert base64.urlsafe_b64decode(shot["inlineData"]["data"]) == SHOT.data


def test_show_names_media_and_prints_none_of_it(tmp_path, capfd):
    async def fill():
        async with Runner(looker(), store=store) as runner:
            await runner.run("go", run_id="r")

    store = str(tmp_path / "runs.db")
    trio.run(fill)
    assert main(["show", "r", "--store", store]) == 0
    text = capfd.readouterr().out
    assert "[Image: image/png, 200,000 bytes]" in text
    assert "\x1b" not in text
    assert main(["show", "r", "--json", "--store", store]) == 0
    text = capfd.readouterr().out
    assert json.loads(text)["events"][2]["parts"][0]["size"] == 200_000
    assert len(text) < 10_000
