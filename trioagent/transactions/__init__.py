"""The rules that run inside a store transaction: claims, the fence, stops, turns and sessions.

Each is a plain function of a `Transaction`. So it is written once for every store, and a change to
a whole tree of runs is atomic. A store may run such a function in another thread, and may run it
again after a conflict, so it never awaits and changes nothing but the transaction.

A row is a snapshot. After a call that may have written to another run, read that run again.
"""
