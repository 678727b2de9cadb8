"""An OAuth provider with PKCE and one-time codes, and an API behind it. Each secret has `hush`."""

import base64
import contextlib
import copy
import hashlib
import http.server
import json
import secrets
import threading
import urllib.parse

CLIENT_SECRET, API_KEY = "hush-client", "hush-key"
# The four letters also turn up by chance, in the midst of the base64 of what is encrypted.
ANY_SECRET = r"hush(?![\w-])(?<![\w-]{12})|hush-(client|key|code|access|refresh|new|token|cache)"


def _fields(query):
    return dict(urllib.parse.parse_qsl(query))


class Provider(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.challenges, self.tokens = {}, set()
        # The paths that were posted to, the verifiers that came, and the tokens that the API got.
        self.posts, self.verifiers, self.shown = [], [], []

    def sign_in(self, auth_config):
        """Do as a user and an ADK client do, and return the answer."""
        answer = copy.deepcopy(auth_config)
        oauth2 = answer["exchangedAuthCredential"]["oauth2"]
        asked = _fields(urllib.parse.urlsplit(oauth2["authUri"]).query)
        code = f"hush-code-{secrets.token_hex(4)}"
        self.challenges[code] = asked.get("code_challenge")
        oauth2["authResponseUri"] = f"{self.url}/back?code={code}&state={asked['state']}"
        return answer


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        form = _fields(self.rfile.read(int(self.headers["Content-Length"])).decode())
        server.posts.append(self.path)
        challenge = None
        if verifier := form.get("code_verifier"):
            server.verifiers.append(verifier)
            digest = hashlib.sha256(verifier.encode()).digest()
            challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        client = "Basic " + base64.b64encode(f"shop:{CLIENT_SECRET}".encode()).decode()
        is_known = self.headers["Authorization"] == client
        if not is_known or server.challenges.pop(form.get("code"), "used") != challenge:
            return self._answer(400, {"error": "invalid_grant"})
        server.tokens.add(token := f"hush-access-{secrets.token_hex(4)}")
        tokens = {"access_token": token, "refresh_token": "hush-refresh", "expires_in": 3600}
        return self._answer(200, tokens | {"token_type": "Bearer"})

    def do_GET(self):
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        self.server.shown.append(token)
        self._answer(*((200, {"name": "Tom"}) if token in self.server.tokens else (401, {})))

    def _answer(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args): ...


@contextlib.contextmanager
def serve():
    with Provider() as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
