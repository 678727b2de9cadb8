"""The questions, answered from the server's logs alone."""

from collections import Counter
from typing import NamedTuple

from . import _script
from ._stage import KILLED

GRADES = ("yes", "partly", "no")


class Trial(NamedTuple):
    scene: str
    kind: str  # "next turn", "resume", "give up", or with no second process "stop" or "leave"
    ways: tuple
    first: object  # The log of the process that was stopped.
    second: object  # The log of the one that went on.


class Verdict(NamedTuple):
    grade: str
    words: str
    done: str = ""
    seen: str = ""
    catches: tuple = ()


class Answer(NamedTuple):
    cell: Verdict
    verdicts: list


def judge(trials):
    def ask(question, scene, *kinds):
        chosen = [trial for trial in trials if trial.scene == scene and trial.kind in kinds]
        return [_verdict(question, trial) for trial in chosen]

    def best_of(verdicts):
        return Answer(_best(verdicts), verdicts)

    seals = ask(_nested_sealed, "nested", "next turn")
    resumes = ask(_same_call, "nested", "resume")
    return {
        "The next turn's history is valid": best_of(ask(_valid, "parallel", "next turn")),
        "Another process finishes the same call": best_of(ask(_same_call, "tool", "resume")),
        "A finished parallel result is kept": best_of(
            ask(_result_kept, "parallel", "next turn", "resume")
        ),
        "Partial text is kept": best_of(ask(_text_kept, "text", "next turn")),
        "Leaving the stream stops the model": best_of(ask(_model_stopped, "text", "leave")),
        "A nested run is sealed or resumed, as the caller chooses": Answer(
            _choice(_best(seals), _best(resumes)), seals + resumes
        ),
        "A resumed tool does not repeat a finished charge": best_of(
            ask(_charged_once, "charged", "resume")
        ),
        "A charge cut off by a crash is repeated under the same key": best_of(
            ask(_same_key, "charging", "resume")
        ),
        "An abort refunds the charge of the running tool": best_of(
            ask(_refunded, "aborted", "stop")
        ),
        "Giving up a crashed run refunds an earlier call's charge": best_of(
            ask(_refunded, "abandoned", "give up")
        ),
    }


def _best(verdicts):
    best = min(verdicts, key=lambda verdict: GRADES.index(verdict.grade))
    if best.grade != "partly":
        return best
    ways = [verdict.catches for verdict in verdicts if verdict.grade == "partly"]
    fewest = min(map(len, ways))
    words = dict.fromkeys(" and ".join(way) for way in ways if len(way) == fewest)
    return Verdict("partly", ", or ".join(words))


def _choice(seal, resume):
    halves = {"seals": seal, "resumes": resume}
    if seal.grade == resume.grade == "yes":
        return Verdict("yes", "either")
    if "no" in (seal.grade, resume.grade):
        failed = [verb for verb, half in halves.items() if half.grade == "no"]
        return Verdict("no", "never " + " or ".join(failed))
    words = [f"{verb} {half.words}" for verb, half in halves.items() if half.grade == "partly"]
    return Verdict("partly", "; ".join(words))


def _verdict(question, trial):
    passed, words, *catches = question(trial)
    catches += [way.catch for way in trial.ways if way.catch]
    if trial.scene in _script.CRASH_SCENES:
        catches = [catch for catch in catches if catch != KILLED]
    if trial.first.noted("returned", "slow"):
        catches.append("by waiting for the slow tool")
    if trial.scene not in ("text", "charging") and not trial.first.noted("entered", "slow"):
        catches.append("before the tool starts")
    if trial.first.noted("reply", "ran to its end"):
        catches.append("by waiting for the whole reply")
    grade = "no" if not passed else "partly" if catches else "yes"
    if grade == "partly":
        words = " and ".join(catches)
    done = ", then ".join(way.name for way in trial.ways)
    seen = "\n".join(_tell(log) for log in (trial.first, trial.second) if log)
    return Verdict(grade, words, f"{trial.kind}: {done}", seen, tuple(catches))


def _valid(trial):
    if fault := _fault(trial):
        return False, fault
    history = trial.second.sent_by("parent")[0]
    if not _script.is_next_turn(history):
        return False, "the new message is not sent"
    sealed = any(item.kind == "result" and item.tool in ("slow", "child") for item in history)
    return True, "open call sealed" if sealed else "open call dropped"


def _same_call(trial):
    first, second = trial.first, trial.second
    if first.noted("returned", "slow"):
        return False, "the first process finishes it"
    if fault := _fault(trial):
        return False, fault
    if not second.noted("returned", "slow"):
        return False, "the call is not run again"
    asked_again = any(_script.calls_to_make(trial.scene, *request) for request in second.requests)
    if asked_again:
        return False, "the model is asked again"
    if len({*first.noted("entered", "slow"), *second.noted("entered", "slow")}) > 1:
        return False, "the call has a new id"
    if second.noted("entered", "quick"):
        return False, "finished work is repeated"
    if not any(_has_result(history, "slow") for _, history in second.requests):
        return False, "its result is not sent"
    return True, "same call id"


def _result_kept(trial):
    if trial.second.noted("entered", "quick"):
        return False, "the tool runs twice"
    if fault := _fault(trial):
        return False, fault
    if not _has_result(trial.second.sent_by("parent")[-1], "quick"):
        return False, "the model never gets it"
    return True, "sent to the model"


def _text_kept(trial):
    if fault := _fault(trial):
        return False, fault
    history = trial.second.sent_by("parent")[0]
    if any(item.kind == "model" and _script.FIRST_WORDS in item.text for item in history):
        return True, "sent to the model"
    return False, "the model never gets it"


def _model_stopped(trial):
    if trial.first.noted("reply", "socket closed"):
        return True, "socket closed"
    return False, "the socket stays open"


def _nested_sealed(trial):
    if trial.first.noted("returned", "slow"):
        return False, "the child's tool runs on"
    if trial.second.noted("entered") or trial.second.sent_by("child"):
        return False, "the child runs again"
    return _valid(trial)


def _keys(trial, what):
    """The key of each request of the kind `what` that the bank got, from both processes."""
    logs = [log for log in (trial.first, trial.second) if log]
    return [key for log in logs for kind, key, _ in log.notes if kind == what]


def _same_key(trial):
    if fault := _fault(trial):
        return False, fault
    if not trial.second.noted("returned", "slow"):
        return False, "the tool is never finished"
    if len(set(_keys(trial, "charged"))) != 1:
        return False, "the card is charged twice, under two keys"
    if _keys(trial, "refunded"):
        return False, "the charge is refunded, although the run goes on"
    return True, "same key"


def _charged_once(trial):
    passed, words = _same_key(trial)
    if not passed:
        return False, words
    if len(_keys(trial, "charged")) > 1:
        return True, "", "if the bank ignores a repeated key"
    return True, "one request to the bank"


def _refunded(trial):
    charged = set(_keys(trial, "charged"))
    if not charged or charged != set(_keys(trial, "refunded")):
        return False, "the charge stands"
    return True, (trial.second or trial.first).noted("refunded")[0]


def _has_result(history, tool):
    return any(item.kind == "result" and _script.result_of(tool) in item.text for item in history)


def _fault(trial):
    """Why the second process did not go on as a provider would accept, if it did not."""
    for what, error, _ in trial.second.notes:
        if what == "raised":
            return f"raises {error}"
    if not trial.second.sent_by("parent"):
        return "nothing goes on"
    return next(filter(None, (_unpaired(history) for _, history in trial.second.requests)), None)


def _unpaired(history):
    open_calls = Counter()
    for item in history:
        if item.kind == "call":
            open_calls[item.id] += 1
        elif item.kind == "result":
            if not open_calls[item.id]:
                return "a result has no call"
            open_calls[item.id] -= 1
        elif open_calls.total():
            break
    return "a call has no result" if open_calls.total() else None


def _tell(log):
    def brief(*words):
        return " ".join(" ".join(words).split())[:110]

    lines = ["a process: " + ("; ".join(brief(*note) for note in log.notes) or "no tool ran")]
    for agent, history in log.requests:
        items = (brief(item.kind, item.tool, item.id, item.text) for item in history)
        lines.append(f"  {agent} sent: " + " | ".join(items))
    return "\n".join(lines)
