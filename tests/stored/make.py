"""Make a folder of stores for tests/stores/test_stored.py. It needs PostgreSQL's programs."""

import argparse
import contextlib
import json
import re
import select
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from tests.stored.reading import read
from tests.support.servers import postgres

HERE = Path(__file__).resolve().parent
DECADE = 10 * 365 * 24 * 3600
# The times by the store's clock: in JSON, in the lease of an undoer, and in milliseconds in a mark.
TIME = r'("(?:seen_at|deadline|undo_at|settles_at|runs_until)":|"undoer":\["[^"]+",[\d.]+,)(\d{10})'
TIME_IN_A_MARK = r"((?:^|')[12]00)([1-9]\d{9})(?=\d{3}\b)"


def a_decade_ago(text):
    """Set the store's times back, so that leases have lapsed and waits are due by any clock."""
    pattern = f"{TIME}|{TIME_IN_A_MARK}"

    def set_back(match):
        before, seconds = filter(None, match.groups())
        return f"{before}{int(seconds) - DECADE}"

    return text and re.sub(pattern, set_back, text)


def fill(scenes, store):
    """Have a worker fill `store`, and kill it. Return what was read just before."""
    command = [sys.executable, HERE / scenes, store]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            if not (select.select([worker.stdout], [], [], 120)[0] and worker.stdout.readline()):
                sys.exit(f"the worker did not get to its end: mend {scenes}")
            return trio.run(read, store)
        finally:
            worker.kill()


def expect(path, alive, store):
    """Write what `store` reads as, one object a line, and what read otherwise before the kill."""
    dead = trio.run(read, store)
    parts = {"read": dead, "before_the_kill": [each for each in alive if each not in dead]}
    lists = [
        f'"{name}": [\n' + ",\n".join(json.dumps(each, separators=",:") for each in items) + "\n]"
        for name, items in parts.items()
    ]
    path.write_text("{" + ",\n".join(lists) + "}\n")


def make_sqlite(scenes, folder, scratch):
    path = scratch / "runs.db"
    alive = fill(scenes, path)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.create_function("set_back", 1, a_decade_ago)
        db.execute("UPDATE runs SET reason = set_back(reason)")
        for table in ("runs", "events", "shared_state"):
            db.execute(f"UPDATE {table} SET data = set_back(data)")
    expect(folder / "sqlite.json", alive, path)  # As the last to close it, this empties the log.
    assert not path.with_name("runs.db-wal").exists()
    shutil.copyfile(path, folder / "runs.sqlite3")


def make_postgres(scenes, folder, cluster):
    url = cluster.new_database()
    alive = fill(scenes, url)
    options = "--schema=trioagent --inserts --no-owner --no-privileges"
    command = [postgres.programs() / "pg_dump", *options.split(), url]
    dump = subprocess.check_output(command, text=True)
    # Settings and psql's commands differ between versions, and comments name the version.
    dump = re.sub(r"(?m)^(SET |SELECT pg_catalog.set_config|\\|--).*\n", "", dump)
    dump = a_decade_ago(re.sub(r"\n{3,}", "\n\n", dump).strip() + "\n")
    (folder / "postgres.sql").write_text(dump)
    postgres.sql(copy := cluster.new_database(), dump)
    expect(folder / "postgres.json", alive, copy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the folder's, such as format-2")
    parser.add_argument("scenes", help="the worker that fills them, such as scenes.py")
    parser.add_argument("--replace", action="store_true", help="only if it was never released")
    args = parser.parse_args()
    if (HERE / args.name).exists() and not args.replace:
        parser.error(f"{args.name} exists, and once released is kept for good: choose another name")
    with tempfile.TemporaryDirectory() as scratch, postgres.Cluster(timezone="UTC") as cluster:
        (folder := Path(scratch, args.name)).mkdir()
        make_sqlite(args.scenes, folder, Path(scratch))
        make_postgres(args.scenes, folder, cluster)
        for path in folder.iterdir():
            for private in (scratch, str(HERE.parents[1]), cluster.password):
                assert private.encode() not in path.read_bytes(), f"{path.name} holds {private}"
        shutil.copytree(folder, HERE / args.name, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
