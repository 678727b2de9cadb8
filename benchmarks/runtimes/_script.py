"""The model's choices and the tool, which every runtime shares."""

PROMPT, ANSWER = "go", "done"


def result_of(n):
    return f"result-{n}"


class Script:
    """Calls `echo` with 0, 1, 2 and so on, `rounds` times, and then answers.

    `in_tool(n)` is awaited inside the tool. Like the model, it yields to the loop once.
    """

    def __init__(self, loop):
        self.loop = loop
        self.rounds = 0
        self.calls = 0
        self.in_tool = lambda n: loop.pause()

        async def echo(n: int) -> str:
            """Say a number back."""
            self.calls += 1
            await self.in_tool(n)
            return result_of(n)

        self.echo = echo

    async def next_call(self, last):
        """Return the `n` to call with after the text `last`, or None if it is time to answer.

        It goes by the last message alone, so it takes constant time, and a run only gets to its
        end if each result reaches the model.
        """
        await self.loop.pause()
        n = 0 if last == PROMPT else int(last.removeprefix("result-")) + 1
        return n if n < self.rounds else None
