"""These modules have ADK itself run what cannot be converted, and store that as it goes.

That is graphs, custom agents, code executors, remote agents, and all of an `AdkRunner`'s app.

A **pass** is what one `run_async` does under ADK: the work on a message, or on some answers. ADK's
own resume cannot tell a node that was cut off from one that has finished, so it is never shown a
pass that was cut off. Such a pass is run again from its start, on the session as it was then, and
each **unit** of it that has finished gives what is stored in place of running. A unit is a node,
an agent, a model's reply, a call or a run of code. So a resumed pass takes a fresh one's way.

`_passes.py` is the place to start. `_recorder.py` keeps the books of one pass, from what
`_earlier.py` reads. `_seams.py` is how ADK's code comes to it, and `_nodes.py`, `_agents.py`,
`_replies.py` and `_calls.py` are the units. `_children.py` is around a node that code runs.
"""
