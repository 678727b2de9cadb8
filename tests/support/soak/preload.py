"""Loads all that a worker needs into the process that it is forked from, so it starts at once."""

import tests.support.soak.travel.driver
import trioagent.stores.postgres._threads  # noqa: F401

tests.support.soak.worker.make_agent(None, 0)
