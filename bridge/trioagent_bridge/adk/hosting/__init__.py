"""These modules have ADK itself run what cannot be converted, and store that as it goes.

They run graphs, custom agents, code executors, remote agents, and all of an `AdkRunner`'s app.

A **pass** is what one `run_async` does under ADK: the work on a message, or on some answers. ADK's
own resume cannot tell a node that was cut off from one that has finished, so ADK is never shown a
pass that was cut off. Such a pass gets another **try** instead, from its start and on the session
as it was then.

A **unit** is a node, an agent, a model's reply, a call or a run of code. A unit that has finished
in an earlier try does not run again. It is **given back**, which means that it yields its stored
outcome. So a resumed pass goes through the same code as a fresh one.

`_passes.py` is the place to start. `_recorder.py` stores the work of one try, and `_earlier.py`
reads that of the tries before it. `_seams.py` wraps ADK's methods so that they reach the recorder.
`_nodes.py`, `_agents.py`, `_replies.py` and `_calls.py` each run one kind of unit, and
`_children.py` numbers the nodes that the app's code runs.
"""
