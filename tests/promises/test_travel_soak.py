"""A short slice of the travel soak, and proof that its books can fail to balance."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import postgres
from tests.support.soak.travel import driver

pytestmark = pytest.mark.slow


def soak(tmp_path, *options):
    """Return the driver's exit status, its counts and its violations."""
    command = [sys.executable, driver.__file__, *options, "--seed=1", f"--keep={tmp_path / 's'}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stderr == ""
    counts, _, violations = done.stdout.partition("violations: ")
    pairs = (line.split(": ") for line in counts.splitlines())
    return done.returncode, {name: int(n) for name, n in pairs}, violations.splitlines()[1:]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_the_books_balance_under_kills_and_aborts(tmp_path, store):
    if store == "postgres" and postgres.programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(postgres.MISSING)
    status, counts, violations = soak(tmp_path, "--kills=25", f"--store={store}")
    assert (status, violations) == (0, []), "\n".join(violations)
    assert counts["SIGKILL"] == 25
    kills = [f"kills inside {where}" for where in driver.INSIDE.values()]
    for name in (*kills, "runs booked", "runs aborted", "bookings cancelled", "requests (late)"):
        assert counts.get(name), counts


@pytest.mark.long
@pytest.mark.parametrize(
    ("without", "complaint"), [("check", "was made 2 times"), ("undo", "is aborted, and has left")]
)
def test_they_do_not_if_the_effects_lack_a_safeguard(tmp_path, without, complaint):
    status, _, violations = soak(tmp_path, "--kills=10", f"--without={without}")
    assert status == 1
    assert any(complaint in violation for violation in violations), violations
