"""This package serves chat clients: one layer that knows no protocol, and a translation for each.

A chat is a session, and a turn is a run. `_chat` reads a chat from the store, `_actions` does what
a request asks, `_rewind` takes turns back, `_turn` reads a run's events as a conversation, and
`_stream` sends that through a protocol's `Writer`.
"""
