"""Metrics, as the real SDK reads them."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.support.basics import last_error, stop_in
from trioagent import (
    Abort,
    Agent,
    Handover,
    MemoryStore,
    ModelReply,
    Runner,
    StoreError,
    Text,
    Usage,
)
from trioagent.otel import Tracing


class Meter:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        provider = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracing = Tracing(meter_provider=provider)

    def points(self, name):
        [resource] = self._reader.get_metrics_data().resource_metrics
        metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
        return [p for metric in metrics if metric.name == name for p in metric.data.data_points]

    def total(self, name):
        return sum(point.value for point in self.points(name))


async def test_live_runs_stops_pickups_and_repeats(gate, agent):
    meter = Meter()
    async with Runner(agent, tracing=meter.tracing) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            assert meter.total("trioagent.runs.live") == 1
            run.stop(Abort("a secret"))
        for _ in range(2):
            await stop_in(runner, gate, Handover())
        gate.open()
        await runner.recover()
    stops = meter.points("trioagent.runs.stops")
    assert {p.attributes["trioagent.stop.reason"]: p.value for p in stops} == {
        "Abort": 1,
        "Handover": 2,
    }
    assert "secret" not in repr(stops)
    names = "runs.live", "runs.pickups", "leases.lapsed", "tool.repeated_attempts"
    assert [meter.total(f"trioagent.{name}") for name in names] == [0, 2, 0, 2]


async def test_a_pickup_after_a_death_is_a_lapsed_lease(gate, agent, monkeypatch):
    async def dead(job, *, write):
        raise last_error("dead")

    meter, store = Meter(), MemoryStore()
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        async with Runner(agent, store=store) as runner, runner.start("go"):
            await gate.entered()
            patch.setattr(store, "_transact", dead)
    gate.open()
    async with Runner(agent, store=store, tracing=meter.tracing) as runner:
        await runner.recover()
    assert meter.total("trioagent.leases.lapsed") == 1


async def test_tokens_and_commits():
    class Model:
        async def generate(self, request, emit):
            return ModelReply([Text("hi")], usage=Usage(input_tokens=30, output_tokens=4))

    meter = Meter()
    async with Runner(Agent("agent", model=Model()), tracing=meter.tracing) as runner:
        await runner.run("go")
        await runner.run("go")
    tokens = meter.points("gen_ai.client.token.usage")
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {"input": 60, "output": 8}
    [commits] = meter.points("trioagent.store.commit.duration")
    assert (commits.count, commits.sum > 0) == (2, True)
