"""This module takes the thinking out of a text that begins with `<think>`.

A server with no parser for its model's reasoning leaves it in the text. Either tag may be split
across chunks, so what may be the start of one is held back until the next piece decides it.
"""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"


class ThinkTags:
    """Splits one streamed text into its thinking and its answer.

    Once `are_past` is true, no tag can come any more, and all further text is the answer. `taken`
    is how many characters came before the answer began.
    """

    def __init__(self) -> None:
        self.are_past = False
        self.has_thought = False
        self.taken = 0
        self._place: Literal["before", "inside", "after"] = "before"
        self._blanks: list[str] = []
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str]:
        """Return the thinking and the answer that can be shown, now that this piece has come."""
        if self.are_past:
            return "", piece
        self.taken += len(piece)
        text, self._held, thought = self._held + piece, "", ""
        if self._place == "before":
            start = text.lstrip()
            self._blanks.append(text[: len(text) - len(start)])
            if not start.startswith(OPEN):
                self._held = start
                return ("", "") if OPEN.startswith(start) else self.end()
            self._place, text = "inside", start.removeprefix(OPEN)
        if self._place == "inside":
            thought, closed, text = text.partition(CLOSE)
            if closed:
                self._place = "after"
            elif (cut := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[cut:]):
                thought, self._held = thought[:cut], thought[cut:]
            thought = thought if self.has_thought else thought.lstrip()
            self.has_thought = self.has_thought or bool(thought)
        if answer := text.lstrip():
            self.are_past = True
            self.taken -= len(answer)
        return thought, answer

    def end(self) -> tuple[str, str]:
        """Return what was held back, since it is no tag after all."""
        if self.are_past:
            return "", ""
        self.are_past = True
        if self._place != "before":
            return self._held, ""
        self.taken = 0
        return "", "".join(self._blanks) + self._held
