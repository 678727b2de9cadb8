"""This module writes the commands that a user can paste to go on. They work from any folder."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

import attrs

from .. import Question, RunRecord
from ._app import App
from ._stores import without_password


@attrs.frozen
class Hints:
    """What is needed to suggest a command that resumes a run, or that continues a chat."""

    program: list[str]
    app: App
    store: str
    encoding: str

    def resume(self, run_id: str, questions: Sequence[Question] = ()) -> str:
        flags = ["--store", self.store]
        for question in questions:
            value = "yes" if question.kind == "confirm" else "VALUE"
            flags += ["--answer", f"{question.id}={value}"]
            # The command may be run late, or twice, when the same id asks something else.
            flags += ["--attempt", f"{question.id}={question.attempt}"]
        return self._command(*_in_order("resume", [str(self.app), run_id], flags))

    def try_undos(self, run_id: str) -> str:
        flags = ["--store", self.store]
        return self._command(*_in_order("try-undos", [str(self.app), run_id], flags))

    def work(self) -> str:
        return self._command("work", str(self.app), "--store", self.store)

    def chat(self, record: RunRecord) -> str:
        user = [] if record.user == "default" else [f"--user={record.user}"]
        session = f"--session={record.session_id}"
        return self._command("run", str(self.app), session, *user, "--store", self.store)

    def _command(self, *words: str) -> str:
        return " ".join(map(self._quote, [*self.program, *words]))

    def _quote(self, word: str) -> str:
        if (
            word.isprintable()
            and word.encode(self.encoding, "ignore").decode(self.encoding) == word
        ):
            return shlex.quote(word)
        # Printed as it is, the word would be escaped for the terminal, and so name something else.
        data = os.fsencode(word)
        plain = {byte for byte in data if 32 <= byte < 127 and byte not in b"\\'"}
        return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in data) + "'"


def command_for(name: str, *words: str, store: str | None) -> str:
    """Return a command to suggest where the app is unknown, so that the user must fill it in."""
    flags = ["--store", without_password(store)] if store else []
    return shlex.join(["trioagent", *_in_order(name, words, flags)])


def _in_order(name: str, words: Sequence[str], flags: Sequence[str]) -> list[str]:
    if any(word.startswith("-") for word in words):
        return [name, *flags, "--", *words]
    return [name, *words, *flags]


def this_program() -> list[str]:
    """Return the words that start this command in the user's shell."""
    script = os.path.abspath(sys.argv[0])
    if os.path.basename(script) != "trioagent":
        return [sys.executable, "-m", "trioagent"]
    # `uv run` puts the script on a PATH that the user's shell does not have.
    found = None if "UV_RUN_RECURSION_DEPTH" in os.environ else shutil.which("trioagent")
    return ["trioagent" if found and os.path.abspath(found) == script else script]
