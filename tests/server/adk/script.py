"""The requests that are sent both to ADK's server and to ours."""

import json
import re

SESSIONS = "/apps/desk/users/ann/sessions"
_ID = re.compile(r"^(\w+-)?[0-9a-f]{8}-[0-9a-f-]{27}$|^(run|call|confirm)_\w{12,}$")


def said(session, *parts, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    message = {"role": "user", "parts": parts}
    return {"appName": "desk", "userId": "ann", "sessionId": session, "newMessage": message, **more}


def body_of(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = response.text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    return response.json() if "json" in response.headers["content-type"] else response.text


def plain(value):
    """Number the ids in the order in which they come, and leave out times and `nodeInfo`."""
    ids = {}

    def numbered(text):
        return _ID.sub(lambda found: f"#{ids.setdefault(found[0], len(ids))}", text)

    def walk(value):
        if isinstance(value, dict):
            kept = sorted(value.keys() - {"timestamp", "lastUpdateTime", "createTime", "nodeInfo"})
            return {numbered(key): walk(value[key]) for key in kept}
        if isinstance(value, list):
            return list(map(walk, value))
        return numbered(value) if isinstance(value, str) else value

    return walk(value)


def answer_to(events, response):
    """Return the part that answers the last long-running call, as ADK's clients find it."""
    event = next(event for event in reversed(events) if event.get("longRunningToolIds"))
    calls = [part["functionCall"] for part in event["content"]["parts"]]
    call = next(call for call in calls if call["id"] in event["longRunningToolIds"])
    return {"functionResponse": {"id": call["id"], "name": call["name"], "response": response}}


async def converse(client):
    """Return each request's status and body, by a name for the request."""
    got = {}

    async def ask(name, method, path, body=None):
        # ADK's server drops a connection after a 500, without a word.
        response = await client.request(method, path, json=body, headers={"connection": "close"})
        got[name] = [response.status_code, body_of(response)]
        return got[name][1]

    async def begin(name, *parts, path="/run", **more):
        await client.post(f"{SESSIONS}/{name}", json={"plan": "gold"})
        return await ask(name, "POST", path, said(name, *parts, **more))

    await ask("apps", "GET", "/list-apps")
    await ask("apps in detail", "GET", "/list-apps?detailed=true")
    await ask("no sessions", "GET", SESSIONS)
    state = {"k": 1, "user:k": 2, "app:k": 3, "temp:k": 4}
    await ask("create", "POST", SESSIONS, {"sessionId": "a", "state": state})
    await ask("create again", "POST", SESSIONS, {"session_id": "a"})
    await ask("create by path", "POST", f"{SESSIONS}/b", {"user:k": 5})
    await ask("get", "GET", f"{SESSIONS}/a")
    await ask("patch", "PATCH", f"{SESSIONS}/a", {"stateDelta": {"k": None, "app:k": 6}})
    await ask("patch unknown", "PATCH", f"{SESSIONS}/z", {"state_delta": {}})
    await ask("list", "GET", SESSIONS)
    await ask("list of another", "GET", "/apps/desk/users/bob/sessions")
    await ask("delete", "DELETE", f"{SESSIONS}/b")
    await ask("delete again", "DELETE", f"{SESSIONS}/b")
    await ask("get deleted", "GET", f"{SESSIONS}/b")
    made = await ask("create without an id", "POST", SESSIONS)
    await ask("run in it", "POST", "/run", said(made["id"], "hi"))
    for path in ("/run", "/run_sse"):
        await ask(f"{path} in no session", "POST", path, said("z", "hi"))
        await ask(f"{path} without a user", "POST", path, {"appName": "desk", "sessionId": "a"})
        await ask(f"{path} without an app", "POST", path, said("a", "hi", appName=None))
    await ask("unknown app", "POST", "/run", said("a", "hi", appName="other"))

    await begin("plain", "hi", streaming=True)
    await begin("sse", "hi", path="/run_sse")
    await begin("streaming", "think", path="/run_sse", streaming=True)
    await begin("tools", "tools", stateDelta={"plan": "tin"})
    await ask("tools session", "GET", f"{SESSIONS}/tools")
    await begin("image", "see", {"inlineData": {"mimeType": "image/png", "data": "+/8="}})
    blob = {"mime_type": "application/pdf", "data": "-_8", "display_name": "a.pdf"}
    snake = {"app_name": "desk", "user_id": "ann", "session_id": "image", "state_delta": {"n": 1}}
    message = {"role": "user", "parts": [{"inline_data": blob}]}
    await ask("snake case", "POST", "/run", {**snake, "new_message": message})
    await ask("image session", "GET", f"{SESSIONS}/image")
    await begin("transfer", "transfer")
    await ask("after transfer", "POST", "/run", said("transfer", "hi"))
    await begin("failing sse", "fail", path="/run_sse")
    await ask("failed session", "GET", f"{SESSIONS}/failing sse")
    await begin("failing", "fail")
    await ask("after failure", "POST", "/run", said("failing sse", "hi"))

    for name, text, response in (
        ("confirmed", "refund", {"confirmed": True}),
        ("declined", "refund", {"response": '{"confirmed": false}'}),
        ("payload", "discount", {"confirmed": True, "payload": {"percent": 10}}),
        ("long", "export", {"status": "done"}),
        ("silent", "callback", {"result": "rang"}),
        ("mixed", "mixed", {"status": "done"}),
    ):
        answer = answer_to(await begin(name, text), response)
        await ask(f"{name} answer", "POST", "/run_sse", said(name, answer))
        await ask(f"{name} session", "GET", f"{SESSIONS}/{name}")
    await begin("long sse", "callback", path="/run_sse")
    await begin("ignored", "refund")
    await ask("ignored question", "POST", "/run", said("ignored", "hi"))
    await begin(
        "stray",
        {"functionResponse": {"id": "x", "name": "export", "response": {}}},
        path="/run_sse",
    )

    await begin("draw", "draw")
    await ask("draw sse", "POST", "/run_sse", said("draw", "draw"))
    await ask("draw whole", "POST", "/run_sse", said("draw", "draw", functionCallEventId="e"))
    await ask("draw session", "GET", f"{SESSIONS}/draw")
    files = f"{SESSIONS}/draw/artifacts"
    blob = {"mime_type": "application/pdf", "data": "+/8=", "displayName": "é.pdf"}
    for name, body in {
        "text": {"filename": "notes/é 1.txt", "artifact": {"text": "one"}},
        "again": {
            "filename": "notes/é 1.txt",
            "artifact": {"text": ""},
            "customMetadata": {"k": 1},
        },
        "bytes": {"filename": "c.pdf", "artifact": {"inline_data": blob}, "custom_metadata": None},
        "empty": {"filename": "d", "artifact": {}},
        "reserved": {"filename": "metadata.json", "artifact": {"text": "x"}},
        "outside": {"filename": "../x", "artifact": {"text": "x"}},
        "nameless": {"artifact": {"text": "x"}},
        "no part": {"filename": "d", "artifact": {"text": 1}},
        "odd part": {"filename": "d", "artifact": {"colour": "red"}},
    }.items():
        await ask(f"save {name}", "POST", files, body)
    await ask("artifacts", "GET", files)
    await ask("artifacts of no session", "GET", f"{SESSIONS}/z/artifacts")
    await ask("artifacts of another", "GET", "/apps/desk/users/bob/sessions/draw/artifacts")
    for name in ("a.png", "user:b.png", "notes/é 1.txt", "c.pdf", "missing"):
        for rest in (
            *("", "?version=0", "?version=7", "/versions", "/versions/metadata"),
            *(f"/versions/{v}{m}" for v in (0, 7, -1, "latest", "x") for m in ("", "/metadata")),
        ):
            await ask(f"load {name}{rest}", "GET", f"{files}/{name}{rest}")
    await ask("load no number", "GET", f"{files}/a.png?version=x")
    for name in ("notes/é 1.txt", "user:b.png", "missing"):
        await ask(f"delete {name}", "DELETE", f"{files}/{name}")
    await ask("artifacts left", "GET", files)
    return got
