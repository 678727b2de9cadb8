"""These modules have ADK run a live session as one step of a run, and store that as it goes.

A live session cannot be run again, because its user and its model have moved on. So unlike in
`hosting`, nothing is given back from the store. A run that was cut off is only brought to its end,
and the next session is a new run that begins with the stored history.

`_step.py` is the place to start. `_recorder.py` stores the events, `_calls.py` makes the calls,
`_streams.py` has those that go on in the background, and `_seals.py` closes what is left open.
`_guest.py` takes the audio and the video out of all that is stored, by way of `_media.py`.
"""
