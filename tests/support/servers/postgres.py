"""A throwaway PostgreSQL cluster on loopback, for tests and benchmarks.

with Cluster() as cluster:
    url = cluster.new_database()
    cluster.restart()
"""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

MISSING = 'PostgreSQL\'s programs were not found: run `eval "$(.ci/postgres)"`'


def programs():
    """Return the folder that holds initdb and pg_ctl, or None."""
    if named := os.environ.get("TRIOAGENT_POSTGRES_BIN"):
        folders = [Path(named)]
    else:
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        folders += [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    return next((folder for folder in folders if (folder / "pg_ctl").exists()), None)


class Cluster:
    """Every method blocks. `settings` go into postgresql.conf."""

    def __init__(self, **settings):
        self._programs = programs()
        if self._programs is None:
            raise RuntimeError(MISSING)
        self.password = f"pw{secrets.token_hex(8)}"
        self._settings = settings
        self._reused = None
        self._names = (f"db{n}" for n in itertools.count())
        # PostgreSQL refuses to run as root.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pg-")))
            self._data = self._folder / "data"
            if self._account:
                os.chown(self._folder, self._account.pw_uid, self._account.pw_gid)
            self._initialise()
            stack.callback(self.stop, "immediate")
            self.start()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._exit.close()

    def url(self, database, port=None):
        return f"postgresql://trio:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def new_database(self):
        """Return the URL of an empty database."""
        name = next(self._names)
        sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    def emptied_database(self):
        """Return the URL of one same database, with no store in it. Quicker than a new one."""
        self._reused = self._reused or self.new_database()
        sql(self._reused, "DROP SCHEMA IF EXISTS trioagent CASCADE")
        return self._reused

    def start(self):
        self._run("pg_ctl", "start", "--wait", "-D", self._data, "-l", self._folder / "log")

    def stop(self, mode="fast"):
        """`mode` is pg_ctl's: "immediate" is a crash."""
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "-D", self._data, "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def cpu_seconds(self):
        """Return the CPU time of the server's processes, living and ended. It needs Linux."""
        first, ticks = (self._data / "postmaster.pid").read_text().split()[0], 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                _, parent, *fields = path.read_text().rpartition(")")[2].split()
                if first in (path.parent.name, parent):
                    ticks += sum(map(int, fields[9:13]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def become_standby(self):
        """Restart as a standby, of no primary."""
        (self._data / "standby.signal").touch()
        self.restart()

    def _initialise(self):
        (secret := self._folder / "password").write_text(self.password)
        secret.chmod(0o644)
        options = "--username=trio --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync"
        self._run("initdb", "-D", self._data, f"--pwfile={secret}", *options.split())
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        place = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        with open(self._data / "postgresql.conf", "a") as file:
            file.writelines(
                f"{key} = '{value}'\n" for key, value in (place | self._settings).items()
            )

    def _run(self, program, *args):
        account = self._account
        who = (
            {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if account else {}
        )
        done = subprocess.run(
            [self._programs / program, *args],
            cwd=self._folder,
            capture_output=True,
            text=True,
            **who,
        )
        if done.returncode:
            log = self._folder / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr}{tail}")


def sql(url, statement):
    """Run a statement on a connection of its own, and return its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []


def cluster_for_tests():
    """The body of a fixture."""
    import pytest

    if programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
    # What is written survives a crash of PostgreSQL without fsync, though not one of the machine.
    with Cluster(fsync="off") as cluster:
        yield cluster
