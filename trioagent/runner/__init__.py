"""The public `Runner` and `Run`, and what it takes to own a run.

A run is admitted (`_admission.py`), waits for its turn (`_queue.py`), and is supervised until it
has come to rest (`_supervisor.py`, which is what a stop does). `engine` does the work in between.
"""
