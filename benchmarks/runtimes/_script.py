"""The scripted model's choices and the tools, which every runtime shares."""

PROMPT, ANSWER = "go", "done"

# These are offered to the model beside `echo`, and are never called.
SPARE_TOOLS = [f"search_shelf_{letter}" for letter in "abcdefghijklmnopqrs"]
# A line of a long result. Like most text, it has characters that JSON must escape.
LINE = 'The parcel for "Tosca" left the depot at noon, and is due in the morning.\n'


def result_of(n):
    return f"result-{n}"


class Script:
    """Calls `echo` with 0, 1, 2 and so on, `rounds` times, and then answers.

    `in_tool(n)` is awaited inside the tool. Like the model, it yields to the loop once.
    `size_of_result(n)` says how many characters of text go before the end of a result.
    """

    def __init__(self, loop):
        self.loop = loop
        self.rounds = 0
        self.calls = 0
        self.in_tool = lambda n: loop.pause()
        self.size_of_result = lambda n: 0

        async def echo(n: int) -> str:
            """Say a number back."""
            self.calls += 1
            await self.in_tool(n)
            size = self.size_of_result(n)
            return (LINE * (size // len(LINE) + 1))[:size] + result_of(n)

        self.echo = echo
        self.tools = [echo, *map(_spare_tool, SPARE_TOOLS)]

    async def next_call(self, last):
        """Return the `n` to call with after the text `last`, or None if it is time to answer.

        It goes by the last message alone, so it takes constant time, and a run only gets to its
        end if each result reaches the model.
        """
        await self.loop.pause()
        n = 0 if last == PROMPT else int(last.removeprefix("result-")) + 1
        return n if n < self.rounds else None


def _spare_tool(name):
    async def search(query: str, limit: int = 10, exact: bool = False) -> str:
        """Search one shelf of the warehouse, and list the parcels that match.

        Args:
            query: The words to look for on a parcel's label.
            limit: How many parcels to list at most.
            exact: Whether the label must have the words in this order.
        """
        raise AssertionError("the model never calls this tool")

    search.__name__ = search.__qualname__ = name
    return search
