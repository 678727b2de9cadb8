"""Faults to plant in effects, undos and waits, each with a program and the faults that show it."""
# ruff: noqa: E501

from typing import NamedTuple

from tests.support.mutants import Mutant
from tests.support.programs.effects.strategies import (
    Ask,
    Child,
    Deal,
    Delegate,
    Flow,
    Make,
    Nap,
    Plan,
    Take,
    Together,
)
from trioagent.engine import _attempt, _failed_steps, _maker, _undoer, _undoing, _waker
from trioagent.engine._effects import EffectWork
from trioagent.records import _effects as _rows
from trioagent.records import _questions
from trioagent.transactions import _answers, _claims, _effects, _undos

SLOW = Make(seconds=2)
PAIR = Plan([[Deal([Make(), SLOW])]])
UNCHECKED = Plan([[Deal([Make(check=False), Make(check=False, replay=False, seconds=2)])]])
FAILS = Plan([[Deal([Make(), Make(), "fail"])]], undo_seconds=1)
BOTH_FAIL = Plan([[Deal([Make(seconds=n / 2), "fail"]) for n in (0, 1)]], undo_seconds=1)
ON_ITS_WAY = Plan([[Deal([Make(timeout=3, seconds=2)])]])
DOUBTS = Plan([[Deal([Make(check=False, troubles=("reply lost",), caught=True), Make()])]])
KEEPS = Plan([[Deal([Make(), Nap(2, stored=False)]), Deal([Make(), Nap(1, stored=False), "keep"])]])
BESIDE = Plan([[Deal([Together([[Child([[Deal([Nap(3), Make()])]])], [SLOW, "keep"]]), "fail"])]])
AHEAD = Plan([[Deal([Together([[Nap(1, stored=False), "keep"], [Nap(2), Make()]]), SLOW, "fail"])]])
TWO_CALLS = Plan([[Deal([Make()])], [Deal([SLOW])]])
NESTED = Plan([[Deal([Child([[Deal([Make()])]]), "fail"])]])
STEP = Plan(Flow([Take([[Deal([Make()])], [Deal([SLOW])]], timeout=1.5, on_error="return")]))
NAPS = Plan([[Deal([Nap(2), Nap(60)])]])
ASKS = Plan([[Deal([Ask("yes", 2)]), Deal([Nap(3, stored=False)])]])
RESTS = Plan([[Deal([Ask("yes", 60)])]])
EXPIRES = Plan([[Delegate([[Deal([Ask("never", 60)])]])]])


class Case(NamedTuple):
    plan: Plan
    faults: list
    mutant: Mutant
    # Whether it shows only if a new message follows the fault.
    sends_message: bool = False


# fmt: off
EFFECT_MUTANTS = [
    Case(UNCHECKED, ["detach"], Mutant(11, "a resume forgets the effects that are done", _maker.Maker.make_effect,
         "is_withdrawn = key", 'row = row._replace(status="running"); is_withdrawn = key')),
    Case(PAIR, ["detach"], Mutant(11, "an effect that was cut off is repeated without its check", EffectWork._take_a_turn,
         "row.attempts and effect._check", "row.failures and effect._check")),
    Case(PAIR, ["detach"], Mutant(11, "what a check finds is ignored", EffectWork._take_a_turn,
         "if found is not NOT_DONE:", "if False:")),
    Case(UNCHECKED, ["detach"], Mutant(11, "an effect's replay=False is ignored", EffectWork._take_a_turn,
         "not effect.replay", "False")),
    Case(ON_ITS_WAY, ["detach"], Mutant(11, "NOT_DONE counts while a request may be on its way", EffectWork._ask_check,
         "or not pause:", "or True:")),
    Case(PAIR, ["crash"], Mutant(11, "an effect is entered before its attempt is stored", EffectWork._make_attempt,
         "await self._store_start(", "self._queue(")),
    Case(PAIR, ["detach"], Mutant(11, "a resume gives an effect a new key", _maker.Maker._new_key,
         "row.created_at,", "row.owner,")),
    Case(PAIR, ["abort"], Mutant(12, "an effect that was cut off is not undone", _rows.given_up,
         'effect.status == "uncertain" or', "")),
    Case(DOUBTS, ["detach"], Mutant(12, "a call that succeeds keeps its uncertain effect", _attempt.Attempt._end_call,
         " or in_doubt", "")),
    Case(FAILS, ["detach"], Mutant(12, "a tool that raises keeps its effects", _attempt.Attempt._end_call,
         "has_failed=has_failed", "has_failed=False")),
    Case(NESTED, ["detach"], Mutant(12, "a failed call keeps the effects of its nested run", _effects._give_up,
         "[row, *nested]", "[row]")),
    Case(TWO_CALLS, ["abort"], Mutant(12, "an Abort spares the calls that have finished", _effects.give_up_run,
         "if not also_finished:", "if True:")),
    Case(TWO_CALLS, ["detach"], Mutant(12, "a new message undoes the calls that have finished", _effects.give_up_run,
         "if not also_finished:", "if False:"), sends_message=True),
    Case(KEEPS, ["abort"], Mutant(12, "keep_effects keeps a sibling's effects", _effects.keep,
         "_kept(effect) if is_chosen else", "_kept(effect) if True else")),
    Case(KEEPS, ["abort"], Mutant(12, "an Abort undoes what was kept", _rows.given_up,
         "effect.kept or", "")),
    Case(BESIDE, ["detach"], Mutant(12, "keep_effects keeps more when it is passed again", _effects.keep,
         "wanted.number > (", "wanted.number >= (")),
    Case(AHEAD, ["detach"], Mutant(12, "keep_effects ignores its key", _maker.Maker.keep_effects,
         "Keep(self._work.key, label,", 'Keep(self._work.key, "",')),
    Case(STEP, ["detach"], Mutant(12, "a failed step keeps its effects", _failed_steps.give_up,
         "also_done=True", "also_done=False")),
    Case(FAILS, ["detach"], Mutant(12, "undos go oldest first", _undos.due_undos,
         "-each.effect.number", "each.effect.number")),
    Case(FAILS, ["detach"], Mutant(12, "an undo counts as done once it has begun", _undos.begin_try,
         "tx.put_effects([effect])", "tx.put_effects([effect._replace(status='undone')]); _one_less_due(tx, due.run.id)")),
    Case(BOTH_FAIL, ["detach"], Mutant(12, "an undoer ignores another's lease", _undos.take_lease,
         "if has_undoer(", "if (lambda *_: False)(")),
    Case(ON_ITS_WAY, ["abort"], Mutant(12, "an undo counts while a request may be on its way", _undoer._Pass._undo,
         "+ seconds_until_landed(", "+ 0 * seconds_until_landed(")),
    Case(FAILS, ["detach"], Mutant(12, "the error that is held back is not stored", _undoing.end_call_with_effects,
         "journal.batch.held_back += (outcome,)", "pass")),
    Case(NAPS, ["detach"], Mutant(13, "a sleep ends early", _answers.set_deadlines,
         "tx.now()", "tx.now() - 1")),
    Case(NAPS, ["detach"], Mutant(13, "a resume begins a wait anew", _maker.Maker._wait,
         "self._stored_wait(wait.id) is None", "True")),
    Case(EXPIRES, ["detach"], Mutant(13, "any resume ends a wait that has a deadline", _questions.ends_of,
         " and wait.deadline <= now", "")),
    Case(ASKS, ["answer"], Mutant(13, "an answer that was accepted loses to the expiry", _questions.ends_of,
         "if answer := first.get((wait.id, wait.attempt)):", "if (answer := first.get((wait.id, wait.attempt))) and now < (wait.deadline or 1e99):")),
    Case(RESTS, ["expire", "clock"], Mutant(13, "a late answer is accepted", _questions.to_answers,
         "question.deadline <= now", "False", also=(_claims._waits_have_changed, "is_late or", ""))),
    Case(NAPS, ["detach"], Mutant(13, "a live run does not wake for its deadline", _waker.Waker._look,
         "seconds if seconds > 0", "seconds + 1000 if seconds > 0")),
]
# fmt: on
