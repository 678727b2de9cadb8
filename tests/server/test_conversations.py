"""The list of conversations over HTTP."""

import pytest

from tests.runner.test_listing import desk, fill
from tests.server.serving import client_of, serving
from tests.server.test_guards import refusal

IN_ORDER = ["failed", "asks", "undo", "chat", "asleep"]


async def listed(client, **params):
    """Return the ids of all pages."""
    page = (await client.get("/conversations", params=params)).json()
    rest = await listed(client, **params | {"after": page["next"]}) if page["next"] else []
    return [each["session_id"] for each in page["conversations"]] + rest


async def test_what_needs_a_person_comes_first_on_pages_of_any_size():
    async with serving(runner := desk()) as client:
        await fill(runner)
        for limit in range(1, 7):
            assert await listed(client, limit=limit) == IN_ORDER
        assert await listed(client, status="needs_person", limit=2) == IN_ORDER[:3]
        assert await listed(client, status="waiting", limit=1) == ["asks", "asleep"]
        assert await listed(client, user="bob") == ["asks", "chat"]

        record = await runner.run("x" * 300 + " needle", session="long")
        assert (await client.get("/conversations?search=Needle")).json() == {
            "conversations": [
                {
                    "session_id": "long",
                    "user": "default",
                    "first_message": "x" * 200,
                    "run_id": record.id,
                    "status": "completed",
                    "needs_person": False,
                    "updated_at": record.updated_at.isoformat(),
                }
            ],
            "next": None,
        }


async def test_a_user_finds_only_their_own():
    async with (
        serving(runner := desk(), user=lambda request: request.headers.get("x-user")) as nobody,
        client_of(nobody.base_url, headers={"x-user": "bob"}) as bob,
    ):
        await fill(runner)
        assert await listed(bob, limit=1) == ["asks", "chat"]
        assert await listed(bob, search="nap") == []
        assert refusal(await bob.get("/conversations?user=ann")) == (403, "Forbidden")
        [anns] = await runner.runs(session="asleep", user="ann")
        response = await bob.get(f"/conversations?after=others:{anns.id}")
        assert refusal(response) == (404, "RunNotFound")
        assert (await nobody.get("/conversations")).status_code == 401


@pytest.mark.parametrize("query", ["status=done", "after=r", "limit=0", "user=" + "x" * 600])
async def test_a_bad_query_is_refused(query):
    async with serving(desk()) as client:
        assert refusal(await client.get(f"/conversations?{query}")) == (400, "BadRequest")
