"""The parts of `stop_table.py`. Each module without an underscore adapts one runtime.

An adapter has `NAME`, its `PACKAGES`, its anyio `BACKEND`, the `LAZY_IMPORTS` that are worth making
ahead, its `STOPS` and its ways to `LEAVE` a stream. It only drives its runtime: what is judged is
what the server saw.
"""
