"""Make a folder of stores for tests/stores/test_stored.py. It needs PostgreSQL's programs."""

import argparse
import json
import re
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from tests.stored.reading import read
from tests.support.servers import postgres

HERE = Path(__file__).resolve().parent
DECADE = 10 * 365 * 24 * 3600


def fill(store):
    """Have a worker fill `store`, and kill it. Return what was read just before."""
    command = [sys.executable, HERE / "scenes.py", store]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            if not (select.select([worker.stdout], [], [], 120)[0] and worker.stdout.readline()):
                sys.exit("the worker did not get to its end: mend scenes.py")
            return trio.run(read, store)
        finally:
            worker.kill()


def expect(path, alive, store):
    """Write what `store` reads as, one object a line, and the records that the kill changed."""
    dead = trio.run(read, store)
    parts = {"read": dead, "before_the_kill": [each for each in alive if each not in dead]}
    lists = [
        f'"{name}": [\n' + ",\n".join(json.dumps(each, separators=",:") for each in items) + "\n]"
        for name, items in parts.items()
    ]
    path.write_text("{" + ",\n".join(lists) + "}\n")


def make_sqlite(folder, scratch):
    path = scratch / "runs.db"
    alive = fill(path)
    expect(folder / "sqlite.json", alive, path)  # As the last to close it, this empties the log.
    assert not path.with_name("runs.db-wal").exists()
    shutil.copyfile(path, folder / "runs.sqlite3")


def make_postgres(folder, cluster):
    url = cluster.new_database()
    alive = fill(url)
    options = "--schema=trioagent --inserts --no-owner --no-privileges"
    command = [postgres.programs() / "pg_dump", *options.split(), url]
    dump = subprocess.check_output(command, text=True)
    # Settings and psql's commands differ between versions, and comments name the version.
    dump = re.sub(r"(?m)^(SET |SELECT pg_catalog.set_config|\\|--).*\n", "", dump)
    dump = re.sub(r"\n{3,}", "\n\n", dump).strip() + "\n"
    # A dead owner is known only by its lease, which must have lapsed by any machine's clock.
    dump = re.sub(r'(?<="seen_at":)\d+', lambda time: str(int(time[0]) - DECADE), dump)
    (folder / "postgres.sql").write_text(dump)
    postgres.sql(copy := cluster.new_database(), dump)
    expect(folder / "postgres.json", alive, copy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the folder's, such as format-2")
    parser.add_argument("--replace", action="store_true", help="only if it was never released")
    args = parser.parse_args()
    if (HERE / args.name).exists() and not args.replace:
        parser.error(f"{args.name} exists, and once released is kept for good: choose another name")
    with tempfile.TemporaryDirectory() as scratch, postgres.Cluster(timezone="UTC") as cluster:
        (folder := Path(scratch, args.name)).mkdir()
        make_sqlite(folder, Path(scratch))
        make_postgres(folder, cluster)
        for path in folder.iterdir():
            for private in (scratch, str(HERE.parents[1]), cluster.password):
                assert private.encode() not in path.read_bytes(), f"{path.name} holds {private}"
        shutil.copytree(folder, HERE / args.name, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
