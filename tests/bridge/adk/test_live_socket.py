"""`AdkRunner.run_live` under ADK's own Gemini client, which talks to a WebSocket on loopback."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import json
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.adk import Agent
from google.adk.models import Gemini
from google.genai import types
from websockets.asyncio.server import serve

from tests.bridge.adk.live_kit import AUDIO, SOUND, Client, on_asyncio
from trioagent import Abort, Detach, current_stop_reason
from trioagent_bridge.adk import AdkRunner

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")

KEY = "a-dummy-key-0123456789"


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """The server's side of a certificate that the client trusts. It insists on `wss`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path = tmp_path / "loopback.pem"
    path.write_bytes(
        certificate.public_bytes(pem) + key.private_bytes(pem, form, serialization.NoEncryption())
    )
    variables = {"SSL_CERT_FILE": str(path), "GOOGLE_API_KEY": KEY, "NO_GCE_CHECK": "true"}
    for variable, value in (variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(variable, value)
    for variable in ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE", "GEMINI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class Peer:
    """The server's end of one connection."""

    def __init__(self, socket):
        self.socket = socket

    async def send(self, **message):
        await self.socket.send(json.dumps(message))

    async def receive(self):
        (body,) = json.loads(await self.socket.recv()).values()
        return body

    async def call(self, name, **args):
        await self.send(toolCall={"functionCalls": [{"id": name, "name": name, "args": args}]})
        await self.send(serverContent={"turnComplete": True})

    async def response(self):
        (responses,) = (await self.receive()).values()
        return responses[0]["response"]


@contextlib.asynccontextmanager
async def serving(tls):
    """Yield the server's URL, and a queue of its peers."""
    peers = asyncio.Queue()

    async def greet(socket):
        peer = Peer(socket)
        assert "model" in await peer.receive()
        await peer.send(setupComplete={})
        peers.put_nowait(peer)
        await socket.wait_closed()

    async with serve(greet, "127.0.0.1", 0, ssl=tls) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", peers


@pytest.mark.parametrize("reason", [Detach("deploy"), Abort("the user left")])
@on_asyncio
async def test_a_session_is_stored_stopped_and_gone_on_with(tls, tmp_path, reason):
    ends = []

    async def watch():
        try:
            yield "price 1"
            await asyncio.Event().wait()
        finally:
            ends.append(current_stop_reason())

    def stop_streaming(function_name: str):
        pass

    async with serving(tls) as (url, peers):
        model = Gemini(model="gemini-live-2.5-flash-native-audio", base_url=url)
        agent = Agent(name="desk", model=model, tools=[watch, stop_streaming])
        options = {"app_name": "app", "auto_create_session": True, "store": tmp_path / "runs.db"}
        async with AdkRunner(agent=agent, **options) as runner:
            client, peer = Client(runner), await peers.get()
            client.queue.send_realtime(AUDIO)
            assert base64.urlsafe_b64encode(SOUND).decode() in json.dumps(await peer.receive())
            sound = {"mimeType": AUDIO.mime_type, "data": base64.b64encode(SOUND).decode()}
            for content in [
                {"inputTranscription": {"text": "watch it", "finished": True}},
                {"modelTurn": {"role": "model", "parts": [{"inlineData": sound}]}},
                {"outputTranscription": {"text": "I will."}},
            ]:
                await peer.send(serverContent=content)
            counts = {"promptTokenCount": 7, "responseTokenCount": 3, "totalTokenCount": 10}
            await peer.send(serverContent={"turnComplete": True}, usageMetadata=counts)
            heard = await client.until(lambda event: event.content)
            assert heard.content.parts[0].inline_data.data == SOUND
            await peer.call("watch")
            assert "pending" in (await peer.response())["status"]
            assert await peer.response() == {"result": "price 1"}

            run = await client.stop(reason)
            await peer.socket.wait_closed()
            assert ends == [reason]
            assert [(each.tool, each.status) for each in run.receipts] == [("watch", "cancelled")]
            assert (run.usage.input_tokens, run.usage.output_tokens) == (7, 3)

        async with AdkRunner(agent=agent, **options) as runner:
            client, peer = Client(runner), await peers.get()
            turns = [types.Content.model_validate(each) for each in (await peer.receive())["turns"]]
            said, answer, call, result = (turn.parts[0] for turn in turns)
            assert (said.text, answer.text, call.function_call.name) == (
                "watch it",
                "I will.",
                "watch",
            )
            assert "may have taken effect" in result.function_response.response["error"]
            await peer.call("watch")
            await peer.response()
            await peer.response()
            await peer.call("stop_streaming", function_name="watch")
            assert await peer.response() == {"status": "cancelled"}
            assert (await client.hang_up()).status == "completed"
            await peer.socket.wait_closed()

    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    assert b"I will." in stored
    assert not any(each in stored for each in (KEY.encode(), SOUND, base64.b64encode(SOUND)))
