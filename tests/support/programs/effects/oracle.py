"""What a program must leave standing in the world, by the manual's table of what is undone.

It knows nothing of the stored effects, and shares no code with the runtime or with the kit. It
walks the program from the inside out, and follows the *fates* that each effect may have had:

- `OPEN`: it is done, and stands unless the work around it is given up.
- `KEPT`: it is past a point of no return.
- `LEFT`: it is in a nested run that was left unfinished, which the end of its call will abort.
- `GONE`: it has not happened, or must have been undone.

Where a stop leaves it open what has happened, an effect has several.
"""

from tests.support.programs.effects.strategies import (
    Child,
    Deal,
    Delegate,
    Flow,
    Make,
    Take,
    Team,
    Together,
    Within,
)
from trioagent import AgentEnded, Rollback, ToolReport, ToolResult

OPEN, KEPT, LEFT, GONE = "open", "kept", "left", "gone"
_CANNOT_BOTH_BE_SEEN = [{"done", "failed", "uncertain"}, {"yes", "no", "never"}]
_CANNOT_BOTH_BE_SEEN += [{"stands", "given up"}]


def note_outcomes(world, events):
    """Note which calls some stored events say have ended, and how."""
    for event in events:
        is_result = isinstance(event, ToolResult) and event.value != {"status": "started"}
        if is_result or (isinstance(event, ToolReport) and event.status != "running"):
            has_failed = event.error_code is not None or event.value == "rescued"
            world.seen[event.name].add("given up" if has_failed else "stands")


def judge(plan, world, record, session):
    world.catch_up()
    note_outcomes(world, session.events)
    assert not world.surprises, world.surprises
    for place, seen in world.seen.items():
        for outcomes in _CANNOT_BOTH_BE_SEEN:
            assert len(seen & outcomes) < 2, f"{place} has ended in two ways: {sorted(seen)}"
    keys = [key for keys in world.keys.values() for key in keys]
    assert len(set(keys)) == len(keys) == len(world.keys), "an effect has not one key of its own"

    walk = _Walk(world)
    fates = walk.step("root", plan.step)
    if record.status != "completed" and not _is_interrupted(record):
        fates = _turned(fates, {OPEN: GONE})
    elif record.status != "completed":
        ended = {event.author for event in session.events if isinstance(event, AgentEnded)}
        cut_off = {place for place, flow in walk.flows.items() if flow not in ended}
        fates |= _turned({p: fates[p] for p in cut_off}, {OPEN: GONE})
    for place, possible in fates.items():
        _judge_effect(world, place, walk.specs[place], possible)


def _is_interrupted(record):
    return not isinstance(record.reason, Rollback) and "message" in record.reason.message


def _judge_effect(world, place, spec, possible):
    standing, landed, seen = world.standing[place], world.landed[place], world.seen[place]
    if spec.check or not spec.replay:
        assert landed <= 1, f"{place} has happened {landed} times"
    if "failed" in seen:
        assert not landed, f"{place} is said to have failed, and has happened"
    if GONE not in possible or ("done" in seen and not spec.undo):
        assert standing, f"{place} should stand, and does not"
    if possible == {GONE} and spec.undo:
        assert not standing, f"{place} should have been undone, and stands"


def _turned(fates, changes, *, surely=True):
    """Return the fates after something that has happened, or that only may have."""
    return {
        place: {changes.get(fate, fate) for fate in possible} | (set() if surely else possible)
        for place, possible in fates.items()
    }


class _Walk:
    """Each method returns the fates of the effects in one part, once that part has ended."""

    def __init__(self, world):
        self._seen = world.seen
        self.specs = {}
        # For each effect of a workflow in the root run, the name of that workflow.
        self.flows = {}
        # The points of no return so far, in the run that is being walked.
        self._keeps = []
        self._depth = 0

    def step(self, place, step):
        if isinstance(step, Flow):
            return self._acts(place, step.acts, {}, flow=place)
        fates, in_background = {}, {}
        if isinstance(step, Team):
            for number, inner in enumerate(step.steps):
                first = len(self._keeps)
                more = self.step(f"{place}_{number}", inner)
                fates = (self._kept(fates, first) if step.kind == "Sequential" else fates) | more
            return fates
        for row, calls in enumerate(step):
            first = len(self._keeps)
            more = [self._call(f"{place}_{row}_{n}", spec) for n, spec in enumerate(calls)]
            fates = self._kept(fates, first)
            in_background = self._kept(in_background, first, surely=False)
            for spec, its in zip(calls, more, strict=True):
                (in_background if getattr(spec, "background", False) else fates).update(its)
        return fates | in_background

    def _kept(self, fates, first, *, surely=True):
        """Pass the points of no return from number `first` on."""
        for place in self._keeps[first:]:
            if seen := self._seen[place]:
                is_sure = surely and "passed" in seen
                fates = _turned(fates, {OPEN: KEPT, LEFT: KEPT}, surely=is_sure)
        return fates

    def _call(self, place, spec):
        match spec:
            case Make():
                self.specs[place] = spec
                fates = {place: {OPEN}}
            case Delegate():
                fates = self._nested(place, spec.step)
            case Deal():
                fates = self._acts(place, spec.acts, {})
        return self._ended(place, _turned(fates, {LEFT: GONE}))

    def _ended(self, place, fates):
        if "stands" in (seen := self._seen[place]):
            return fates
        return _turned(fates, {OPEN: GONE}, surely="given up" in seen)

    def _nested(self, place, step):
        outer, self._keeps = self._keeps, []
        self._depth += 1
        fates = self.step(place, step)
        self._depth -= 1
        self._keeps = outer
        return fates

    def _acts(self, place, acts, fates, flow=None):
        """`fates` are those of the earlier acts of the same call or workflow."""
        for number, act in enumerate(acts):
            fates = self._act(f"{place}_{number}", act, fates, flow)
        return fates

    def _act(self, place, act, fates, flow):
        seen, first = self._seen[place], len(self._keeps)
        match act:
            case Make():
                self.specs[place] = act
                if flow and not self._depth:
                    self.flows[place] = flow
                return fates | {
                    place: {OPEN} if "done" in seen else {GONE} if seen else {OPEN, GONE}
                }
            case "keep":
                self._keeps.append(place)
                return self._kept(fates, first)
            case Child():
                inner = self._nested(place, act.step)
                if "completed" in seen:
                    return fates | inner
                return fates | _turned(inner, {OPEN: LEFT}, surely=bool(seen))
            case Take():
                inner = self.step(f"{place}_s", act.step)
                # A step keeps what the earlier steps have done, and not what its workflow has.
                earlier = {p: each for p, each in fates.items() if "_s" in p.removeprefix(flow)}
                fates = fates | self._kept(earlier, first)
                return fates | (self._ended(place, inner) if act.on_error == "return" else inner)
            case Within():
                return self._acts(place, act.acts, fates, flow)
            case Together():
                return self._lanes(place, act.lanes, fates, flow)
        return fates

    def _lanes(self, place, lanes, fates, flow):
        """What is done in one lane when another passes its point of no return is up to chance."""
        first, inner = len(self._keeps), {}
        for number, lane in enumerate(lanes):
            after = self._acts(f"{place}_{number}", lane, fates, flow)
            inner |= {each: after[each] for each in after if each not in fates}
            fates = {each: after[each] for each in fates}
        return fates | self._kept(inner, first, surely=False)
