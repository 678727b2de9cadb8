"""trioagent with its `Claude` client."""

from trioagent.anthropic import Claude

from .ours import open_with_model


def open_client(script, url):
    return open_with_model(
        script, Claude("bench", base_url=url.removesuffix("/v1"), api_key="unused")
    )
