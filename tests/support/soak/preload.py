"""Loads what a worker needs into the process that workers are forked from, so they start at once."""

import tests.support.soak.driver
import trioagent.stores.postgres._threads  # noqa: F401

tests.support.soak.worker.make_agent(None, 0)
