"""These modules are `AdkRunner`, which stands in for ADK's `Runner` in an app that calls it.

An invocation is a run of ours, in which ADK's own runner is the guest. `_runner.py` is the class.
`_invocations.py` finds or begins the run that a request means, and `_relay.py` passes its events to
the caller and the caller's cancels to it. `_sessions.py` is the session service, on `_store.py`,
and `_mirror.py` keeps the app's own service in step with that. `_nodes.py` nests a runner that a
node or a custom agent uses. `_agent.py` is for ADK's evaluation.
"""
