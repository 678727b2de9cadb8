"""Node with the real chat clients, and with the client code that the docs give."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import trio

HERE = Path(__file__).parent
DOCS = HERE.parents[2] / "docs/guides"


@pytest.fixture(scope="module")
def js(tmp_path_factory):
    """`await js(code)` runs the body of an async function. What it assigns to is global."""
    if not (clients := os.environ.get("TRIOAGENT_CHAT_CLIENTS")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            'TRIOAGENT_CHAT_CLIENTS is unset: eval "$(.ci/chat-clients)"'
        )
    folder = tmp_path_factory.mktemp("clients")
    (folder / "node_modules").symlink_to(Path(clients) / "node_modules")
    (folder / "package.json").write_text('{"type": "module"}')
    shutil.copy(HERE / "driver.mjs", folder)
    for page in ("ai-sdk.md", "ag-ui.md"):
        block = re.search(r'```js title="(.*?)"\n(.*?)```', (DOCS / page).read_text(), re.DOTALL)
        (folder / block[1]).write_text(block[2])

    command = [Path(clients) / "node", folder / "driver.mjs"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as node:

        async def run(code):
            print(json.dumps(code), file=node.stdin, flush=True)
            line = await trio.to_thread.run_sync(node.stdout.readline, abandon_on_cancel=True)
            reply = json.loads(line)
            assert (reply.get("error"), reply["warnings"]) == (None, [])
            return reply.get("value")

        yield run
        node.kill()
