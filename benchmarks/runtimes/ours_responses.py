"""trioagent with its `OpenAIResponses` client."""

from trioagent.openai import OpenAIResponses

from .ours import open_with_model


def open_client(script, url):
    return open_with_model(script, OpenAIResponses("bench", base_url=url, api_key="unused"))
