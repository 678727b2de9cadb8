"""Judges the ledger of a soak in which no worker dies: nothing that was paid for may be lost.

Only a freeze is an excuse, because a worker that stands still past its lease does lose its runs.
An `owner` in the ledger is one claim on one run, so the excuse goes no further than those claims.
"""

import collections


def check_payments(lines, stored):
    displaced = displaced_owners(lines)
    return [*_check_kept(lines, stored, displaced), *_check_woken(lines, displaced)]


def displaced_owners(lines):
    """Return the owners whose run another worker claimed while they were frozen.

    A claim is noted before it is stored, so only work under it proves that it had taken effect.
    Each owner comes with the position at which it woke if there is such proof, and else with None.
    """
    claims, replaces, displaced, frozen = collections.defaultdict(list), {}, {}, None
    for position, line in enumerate(lines):
        match line:
            case {"kind": "frozen", "worker": frozen}:
                proven = []
            case {"kind": "thawed"}:
                displaced.update((each, displaced[each] or position) for each in proven)
                frozen = None
            case {"kind": "claim", "run": run, "owner": owner, "pid": pid}:
                replaces[owner] = [
                    each["owner"] for each in claims[run] if each["pid"] == frozen != pid
                ]
                displaced.update((each, displaced.get(each)) for each in replaces[owner])
                claims[run].append(line)
            case {"kind": "enter" | "ask", "owner": owner} if frozen:
                proven += replaces[owner]
    return displaced


def _check_kept(lines, stored, displaced):
    """Each payment must be the result of its call, and each reply must be given once."""
    paid = [
        line
        for line in lines
        if line["kind"] in ("paid", "replied") and line["owner"] not in displaced
    ]
    for call, times in collections.Counter(line["call"] for line in paid).items():
        if times > 1:
            yield f"{call} was paid for {times} times"
    for line in paid:
        if line["kind"] == "paid":
            result = stored.results.get(line["call"])
            if result is None or result.value != {key: line[key] for key in ("attempt", "owner")}:
                yield f"attempt {line['attempt']} of {line['call']} was paid for, and is not stored"


def _check_woken(lines, displaced):
    """A worker may finish the step in which it was frozen, and no other of a run it has lost."""
    for position, line in enumerate(lines):
        if line["kind"] in ("paid", "enter", "ask") and (woke := displaced.get(line["owner"])):
            since = [each["kind"] for each in lines[woke:position] if each["pid"] == line["pid"]]
            if position > woke and set(since) - {"saw"}:
                yield f"a worker woke, and went on with {line['call']} of a run that it had lost"
