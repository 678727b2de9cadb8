"""How the commands show a reply's model, ending and sources, and what a tree has cost."""

import json

import pytest

from trioagent.cli import main

APP = "tests.support.cited"


@pytest.fixture
def cli(tmp_path, capfd):
    def cli(*words):
        assert main([*words, "--store", str(tmp_path / "runs.db")]) == 0
        return capfd.readouterr()

    return cli


def test_run_and_show_say_that_a_reply_was_cut_off_and_name_its_sources(cli):
    ran = cli("run", APP, "go", "--run-id", "r")
    assert ran.out == "Café au lait is\n"
    shown = cli("show", "r").out
    for text in (ran.err, shown):
        assert "the reply was cut off at its token limit" in text
        assert text.count("source: Coffee https://example.com/coffee") == 1
        assert r"source: <b>Milk</b>\x1b[2J javascript:alert(1)" in text
    assert shown.splitlines()[-3:] == [
        "models   desk-v1, helper-v1",
        "usage    model calls: 2, input tokens: 200 (120 read from a cache, 60 written to a cache),"
        " output tokens: 40 (30 reasoning)",
        "total    model calls: 3, input tokens: 300 (180 read from a cache, 90 written to a cache),"
        " output tokens: 60 (45 reasoning)",
    ]


def test_json_has_them_too(cli):
    cli("run", APP, "go", "--run-id", "r")
    tree = json.loads(cli("show", "r", "--json").out)
    *_, answer = (event for event in tree["events"] if event["type"] == "ModelMessage")
    assert (answer["model"], answer["finish"]) == ("desk-v1", "length")
    assert answer["citations"][1]["start"] == 5
    assert (tree["usage"]["input_tokens"], tree["total_usage"]["input_tokens"]) == (200, 300)
    assert tree["total_usage"]["cache_read_tokens"] == 180
