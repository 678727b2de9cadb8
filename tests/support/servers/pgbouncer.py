"""A real PgBouncer on loopback, in front of a test's cluster."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

MISSING = 'PgBouncer was not found: run `eval "$(.ci/pgbouncer)"`'


@contextlib.contextmanager
def pooled(cluster, url, **settings):
    """Give `url`, changed to lead through a pooler. `settings` go into its configuration."""
    named = os.environ.get("TRIOAGENT_PGBOUNCER")
    program = named or shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="pgbouncer-") as folder:
        users, configuration = Path(folder, "users"), Path(folder, "pgbouncer.ini")
        users.write_text(f'"trio" "{cluster.password}"\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": users,
            "pool_mode": "transaction",
            # Nobody reads its log once it is up, so that must stay short.
            "log_connections": 0,
            "log_disconnections": 0,
            **({"user": "nobody"} if os.geteuid() == 0 else {}),  # It refuses to run as root.
            **settings,
        }
        configuration.write_text(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port}\n[pgbouncer]\n"
            + "".join(f"{key} = {value}\n" for key, value in settings.items())
        )
        with subprocess.Popen([program, configuration], stderr=subprocess.PIPE) as process:
            try:
                log = b""
                while b"process up" not in log:
                    line = process.stderr.readline()
                    assert line, f"PgBouncer did not start: {log.decode()}"
                    log += line
                yield url.replace(f":{cluster.port}/", f":{port}/")
            finally:
                process.kill()
