"""This module has the OpenTelemetry instruments, and says what each measurement is labelled with.

A label is a name from the user's code, a model's name or one of a few fixed words. An id or a
message would make a new series for each run.
"""

import contextlib
from collections.abc import Callable, Iterator

from opentelemetry import metrics

from ..records._record import RunRecord
from ..records._request import ModelReply

# The default buckets are meant for milliseconds.
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LONG_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 3600)
_TOKENS = tuple(4**power for power in range(14))
# An effect with one of these statuses may stand although nobody wants it.
_UNSETTLED = "uncertain", "undo_due"


class Metrics:
    """The instruments of one `Tracing`."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("trioagent", meter_provider=provider)
        self._live = meter.create_up_down_counter(
            "trioagent.runs.live", "{run}", "Runs that this process owns."
        )
        self._stops = meter.create_counter(
            "trioagent.runs.stops", "{stop}", "Runs that were stopped while this process had them."
        )
        self._pickups = meter.create_counter(
            "trioagent.runs.pickups", "{run}", "Runs that were picked up from another worker."
        )
        self._lapsed = meter.create_counter(
            "trioagent.leases.lapsed", "{lease}", "Pickups of runs whose owner had died or frozen."
        )
        self._repeats = meter.create_counter(
            "trioagent.tool.repeated_attempts", "{attempt}", "Attempts at a call beyond its first."
        )
        self._commits = meter.create_histogram(
            "trioagent.store.commit.duration",
            "s",
            "How long a run has waited for one of its writes.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "The tokens of one reply.",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        # These tokens are already in the counts above. They have a metric of their own, because a
        # sum over all types of token would otherwise count them twice.
        self._token_parts = meter.create_histogram(
            "trioagent.token.usage.breakdown",
            "{token}",
            "The tokens of one reply that were read from a cache, written to one, or reasoning.",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        self._replies = meter.create_counter(
            "trioagent.model.replies", "{reply}", "Replies of models, by how they ended."
        )
        self._effects = meter.create_histogram(
            "trioagent.effect.duration",
            "s",
            "How long one call of an effect, of its check or of its undo has taken.",
            explicit_bucket_boundaries_advisory=_LONG_SECONDS,
        )
        self._unsettled = meter.create_counter(
            "trioagent.effects.unsettled",
            "{effect}",
            "Effects that a run has left uncertain, or with their undo due.",
        )
        self._waits = meter.create_counter(
            "trioagent.waits.ended", "{wait}", "Sleeps and questions that have ended."
        )
        self._lateness = meter.create_histogram(
            "trioagent.waits.lateness",
            "s",
            "How long after its deadline a wait was ended.",
            explicit_bucket_boundaries_advisory=_LONG_SECONDS,
        )

    @contextlib.contextmanager
    def live(self, record: Callable[[], RunRecord]) -> Iterator[None]:
        labels = _labels_of(first := record())
        before = {effect.key: effect.status for effect in first.effects}
        self._live.add(1, labels)
        try:
            yield
        finally:
            self._live.add(-1, labels)
            if (last := record()).reason is not None:
                self._stops.add(1, labels | {"trioagent.stop.reason": type(last.reason).__name__})
            for effect in last.effects:
                if effect.status in _UNSETTLED and effect.status != before.get(effect.key):
                    which = {
                        "trioagent.effect.name": printable(effect.name),
                        "trioagent.effect.status": effect.status,
                    }
                    self._unsettled.add(1, labels | which)

    def effect_called(self, name: str, role: str, outcome: str, seconds: float) -> None:
        labels = {
            "trioagent.effect.name": printable(name),
            "trioagent.effect.role": role,
            "trioagent.effect.outcome": outcome,
        }
        self._effects.record(seconds, labels)

    def wait_ended(self, record: RunRecord, kind: str, outcome: str, late: float | None) -> None:
        labels = _labels_of(record) | {"trioagent.wait.kind": kind}
        self._waits.add(1, labels | {"trioagent.wait.outcome": outcome})
        if late is not None:
            self._lateness.record(late, labels)

    def picked_up(self, record: RunRecord, *, lease_lapsed: bool) -> None:
        self._pickups.add(1, labels := _labels_of(record))
        self._lapsed.add(int(lease_lapsed), labels)

    def repeated(self, tool: str) -> None:
        self._repeats.add(1, {"gen_ai.tool.name": printable(tool)})

    def committed(self, seconds: float) -> None:
        self._commits.record(seconds)

    def replied(self, reply: ModelReply, ending: str, model: str, provider: str) -> None:
        labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": printable(provider),
            "gen_ai.request.model": printable(model),
        }
        if reply.model:
            labels["gen_ai.response.model"] = printable(reply.model)
        self._replies.add(1, labels | {"gen_ai.response.finish_reasons": ending})
        usage = reply.usage
        for kind, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if tokens is not None:
                self._tokens.record(tokens, labels | {"gen_ai.token.type": kind})
        for kind, tokens in (
            ("cache_read", usage.cache_read_tokens),
            ("cache_creation", usage.cache_write_tokens),
            ("reasoning", usage.reasoning_tokens),
        ):
            if tokens is not None:
                self._token_parts.record(tokens, labels | {"gen_ai.token.type": kind})


def printable(text: str) -> str:
    """Replace lone surrogates, because an exporter drops its whole batch for one."""
    return text.encode(errors="replace").decode()


def _labels_of(record: RunRecord) -> dict[str, str]:
    return {"trioagent.app": printable(record.app), "gen_ai.agent.name": printable(record.agent)}
