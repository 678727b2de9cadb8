"""A database to fill, beside whatever else a PostgreSQL server holds."""

import contextlib
import secrets
from urllib.parse import urlsplit


@contextlib.contextmanager
def scratch_database(url):
    import psycopg  # Late, so that it is not in the memory of the other cases.

    name = f"trioagent_growth_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
        try:
            parts = urlsplit(url)
            # Of two names in a URL, libpq takes the last.
            query = "&".join(filter(None, [parts.query, f"dbname={name}"]))
            yield f"{parts.scheme}://{parts.netloc}/{name}?{query}"
        finally:
            db.execute(f"DROP DATABASE {name} WITH (FORCE)")
