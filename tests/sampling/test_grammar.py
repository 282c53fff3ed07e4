"""Regexes, Lark grammars and Python types as constraints, and drafting the tokens that they force."""

import dataclasses
import inspect
import os
import re
from typing import Literal

import pydantic
import pytest
from serving import HI
from support import CITY, llamapy_command, record_steps

import llamapy

LIST = """
start: "[" ITEM ("," ITEM)~0..3 "]"  // a } in a comment
ITEM: /[a-c]{1,2}/ | "é"
"""
HELD = [{"regex": r"\d{3}/[a-f]{2,4}"}, {"grammar": LIST}, {"json_schema": CITY}]


@pytest.fixture(scope="module")
def model(tiny_chat):
    return llamapy.load(tiny_chat)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (HELD[0], "[0-9]{3}/[a-f]{2,4}"),
        (HELD[1], r"\[([a-c]{1,2}|é)(,([a-c]{1,2}|é)){0,3}\]"),
        ({"regex": ""}, ""),
    ],
)
def test_a_random_model_s_text_matches(model, options, pattern):
    for seed in range(20):
        for done in model.generate("a", seed=seed, **options), model.chat(HI, seed=seed, **options):
            assert done.finish_reason == "stop" and re.fullmatch(pattern, done.text)


@pytest.mark.parametrize("options", [*HELD, {"regex": "(?s:.)*"}, {"regex": "[a-z ]*"}])
def test_greedy_decoding_picks_what_a_whole_mask_would(model, options):
    prompts = [[token] for token in range(2, 60)]
    assert model.generate(prompts, 30, 0, **options) == model.generate(prompts, 30, top_k=1, **options)


def test_forced_tokens_are_drafted_and_change_nothing(tiny_chat, monkeypatch):
    monkeypatch.setattr("llamapy.api.SMALL_MODEL_BYTES", 0)
    results, counts = [], []
    for speculate in False, True:
        steps = record_steps(model := llamapy.load(tiny_chat, speculate=speculate))
        results.append([model.generate("a", seed=seed, json_schema=CITY, logprobs=1) for seed in range(5)])
        counts.append(len(steps))
    assert results[0] == results[1] and counts[1] < 0.6 * counts[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(?=a)"}, "the regex cannot be followed.*look-around"),
        ({"regex": "a/\nother: /("}, "the regex cannot be followed"),
        ({"grammar": "start: missing"}, "the grammar cannot be followed.*missing"),
        ({"grammar": ""}, "the grammar cannot be followed"),
        ({"regex": re.compile("a")}, "regex must be a string"),
        ({"regex": "a", "json_schema": {}}, "either a JSON schema or a regex"),
        ({"regex": "a", "stop": "b"}, "either it or a regex"),
    ],
)
def test_a_mistake_gets_one_line(model, options, cause):
    with pytest.raises(llamapy.Error, match=cause) as raised:
        model.generate("a", **options)
    assert "\n" not in str(raised.value)


class Trip(pydantic.BaseModel):
    city: Literal["Rome", "Oslo"]
    days: int = pydantic.Field(ge=1, le=3)


@dataclasses.dataclass
class Switch:
    on: bool


class Fussy(Trip):
    @pydantic.field_validator("days")
    def never(cls, _):
        raise ValueError("not today")


def test_a_type_is_a_schema_and_gives_an_instance(model):
    for seed in range(5):
        assert isinstance(model.chat(HI, json_schema=Trip, seed=seed).parsed, Trip)
        assert isinstance(model.generate("a", json_schema=Switch, seed=seed).parsed, Switch)
        assert model.chat(HI, json_schema=tuple[bool, Literal[7]], seed=seed).parsed[1] == 7
        assert model.chat(HI, json_schema=CITY, seed=seed).parsed.keys() == {"city", "days"}
    assert model.chat(HI, 3).parsed is None
    for kind, limit, cause in (Trip, 3, "cut short"), (Fussy, None, "days: Value error, not today"):
        with pytest.raises(llamapy.Error, match=cause):
            _ = model.chat(HI, limit, json_schema=kind).parsed


def test_each_signature_shows_its_options(model):
    for name in "generate", "stream", "agenerate", "astream", "chat", "stream_chat", "achat", "astream_chat":
        parameters = inspect.signature(getattr(model, name)).parameters
        assert (parameters["top_k"].annotation, parameters["top_k"].default) == (int, 0)
        assert ("tools" in parameters) == ("chat" in name)
    with pytest.raises(TypeError, match="no option 'tools'"):
        model.generate("a", tools=[])
    with pytest.raises(TypeError, match="max_tokens"):
        model.generate("a", 5, max_tokens=5)


def test_the_flags(tiny_chat, tmp_path):
    (tmp_path / "g").write_bytes(b"\xef\xbb\xbf" + LIST.replace("\n", "\r\n").encode())
    done = llamapy_command(tiny_chat, "Well?", "--grammar", tmp_path / "g", "-s", 1, input=b"")
    assert (
        done.stdout.decode()
        == llamapy.load(tiny_chat).chat([HI[0] | {"content": "Well?"}], grammar=LIST, seed=1).text + "\n"
    )
    done = llamapy_command(tiny_chat, "--regex", "-[0-9]{9}", "--max-tokens", 3)
    assert done.returncode == 1 and b"the text was cut short" in done.stderr


@pytest.mark.parametrize("signal", [KeyboardInterrupt(), SystemExit(143)])
def test_a_signal_inside_the_grammar_s_library_stays_a_signal(tiny_chat, monkeypatch, signal):
    stream = (model := llamapy.load(tiny_chat)).stream("a", regex="the quick fox")

    def interrupted(_):
        raise signal

    monkeypatch.setattr(model.tokenizer, "encode_plain", interrupted)
    with pytest.raises(type(signal)) as raised:
        stream.result()
    assert raised.value.args == signal.args


def test_a_grammar_from_a_pipe_is_read_once(tiny_chat):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write('start: "yes"')
    with open(reading):
        done = llamapy_command(
            tiny_chat, "Well?", "--grammar", f"/dev/fd/{reading}", input=b"", pass_fds=[reading]
        )
    assert done.stdout == b"yes\n"
