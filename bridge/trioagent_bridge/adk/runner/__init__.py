"""These modules are `AdkRunner`, which stands in for ADK's `Runner` in an app that calls it.

An invocation is a run of ours, in which ADK's own runner is the guest.

- `_runner.py` has the class.
- `_invocations.py` finds or begins the run that a request means, and `_answers.py` matches the
  request's function responses with that run's questions.
- `_relay.py` passes the run's events to the caller, and the caller's cancels to the run.
- `_sessions.py` is the session service, which is built on `_store.py`. `_mirror.py` keeps the app's
  own service in step with it.
- `_nodes.py` nests a runner that a node or a custom agent uses.
- `_agent.py` wraps the runner in an agent, for ADK's evaluation.
"""
