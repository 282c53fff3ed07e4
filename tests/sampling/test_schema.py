"""Replies held to a JSON schema, checked by `jsonschema`."""

import enum
import json
import random
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer
from support import llamapy_command

import llamapy
from llamapy.sampling.matcher import new_matcher
from llamapy.sampling.schema import MAX_DEPTH, json_rule

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "größe 🦙": {"type": "integer", "minimum": 1, "maximum": 250},
        "tags": {"type": "array", "items": {"enum": ["</s>", "b c", None]}, "maxItems": 3},
    },
    "required": ["name", "größe 🦙", "tags"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "integer", "minimum": -500, "maximum": 70000},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]{3}$"},
    {"anyOf": [{"type": "boolean"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
]


@pytest.mark.parametrize("source", ["tiny", "llama_2", "tiny_gguf", "wide_gguf", "tiny_llama2c"])
def test_random_models_write_valid_json(request, source):
    model = llamapy.load(request.getfixturevalue(source))
    streams = [(model.stream("a", seed=seed, json_schema=s), s) for s in SCHEMAS for seed in range(15)]
    finished = [(stream.result().text, s) for stream, s in streams if stream.result().finish_reason == "stop"]
    assert len(finished) >= 45
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema)


def test_a_chat_gives_a_sensible_answer(smollm):
    schema = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    done = llamapy.load(smollm).chat(question, 60, 0, json_schema=schema | {"additionalProperties": False})
    assert json.loads(done.text) == {"capital": "Paris"}


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json_schema": {"$ref": "other.json"}},
        {"json_schema": {"const": {1, 2}}},
        {"json_schema": "{}"},
        {"json_schema": {"x-guidance": 1}},
        {"json_schema": {}, "stop": "}"},
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_enforced_is_refused(tiny, options):
    with pytest.raises(llamapy.Error, match="schema") as error:
        llamapy.load(tiny).stream("a", **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("link", ["REF", '{"items": REF}', '{"properties": {"a": REF}, "required": ["a"]}'])
def test_a_chain_of_references_never_fills_the_stack(tiny, link):
    def chain(length):
        links = {
            f"d{i}": json.loads(link.replace("REF", f'{{"$ref": "#/$defs/d{i + 1}"}}')) for i in range(length)
        }
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}

    model = llamapy.load(tiny)
    longest = int((MAX_DEPTH - 1) / (2 + link.replace("REF", "{}").count("{") + 0.1 * ("required" in link)))
    assert model.generate("a", 1, seed=1, json_schema=chain(longest)).tokens
    for length in longest + 1, 30_000:
        with pytest.raises(llamapy.Error, match="too many references"):
            model.generate("a", 1, json_schema=chain(length))


def test_nor_do_references_that_read_the_same(tiny):
    links = {f"d{i}": {"$id": "urn:x/" + "a/" * i, "properties": {"p": {"$ref": "a/"}}} for i in range(400)}
    with pytest.raises(llamapy.Error, match="too many references"):
        llamapy.load(tiny).generate("a", 1, json_schema={"$defs": links})


def test_nor_do_many_properties(tiny, monkeypatch):
    monkeypatch.setattr("llamapy.system.isolation.MAX_SECONDS", 25)  # the limit on size is tested, not speed
    model, names = llamapy.load(tiny), [f"k{i}" for i in range(15_001)]
    assert model.generate("a", 1, json_schema={"type": "object", "required": names[1:]}).text.startswith("{")
    with pytest.raises(llamapy.Error, match="or properties"):
        model.generate(
            "a", 1, json_schema={"allOf": [{"required": names[:9000]}, {"required": names[9000:]}]}
        )


BYTES = LLTokenizer("byte")


def allowed(schema, texts):
    matcher = new_matcher(BYTES, "start: " + json_rule(schema))
    if matcher.is_error():
        return []
    return [text for text in texts if matcher.validate_tokens([*text.encode(), BYTES.eos_token]) > len(text)]


def test_bounds_allow_no_wrong_number_and_every_short_right_one():
    rng, edges = (
        random.Random(0),
        [0, 1, 10, 99, 0.5, 0.25, 0.001, 1.05, 9.99, 123.456, 2**53 - 1, 2**53 + 1, 2**62],
    )
    for _ in range(300):
        low, high = sorted(rng.choice(edges) * rng.choice([1, -1]) for _ in range(2))
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        schema = {"type": rng.choice(["number", "integer"])} | dict(rng.sample(bounds, rng.choice([1, 2, 2])))
        starts = {str(int(abs(x)) + step) for x in (low, high) for step in (-1, 0, 1)} - {"-1"}
        starts |= {str(abs(x))[:length].rstrip(".") for x in (low, high) for length in range(1, 20)}
        ends = ["", ".0", ".9", "." + "9" * 20, "." + "0" * 20 + "1"]
        texts = [sign + x + end for sign in ("", "-") for x in starts for end in ([""] if "." in x else ends)]
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        valid = {text for text in texts if is_valid(json.loads(text))}
        short = {x for x in valid if len(x) < 9 and json.dumps(json.loads(x)) == x and not x.endswith(".0")}
        assert short <= set(allowed(schema, texts)) <= valid, schema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    mother: Cat | None = pydantic.Field(None, deprecated=True)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Bird(pydantic.BaseModel):
    kind: Literal["bird"]


AN_ID = "12345678-1234-4234-8234-123456789abc"


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (Path, "a/b", 1),
        (bytes, "a", None),
        (pydantic.UUID4, AN_ID, 1),
        (pydantic.conint(ge=-(2**63), le=2**63 - 1), -1234567890123456789, 2**63),
        (pydantic.confloat(ge=-1.7e308, le=1.7e308), 2.5, "a"),
        (Literal[2**60], 2**60, 2**60 + 1),
        (dict[Literal["a", "b"], bool], {"b": True}, {"c": True}),
        (dict[enum.StrEnum("Key", "a b"), int], {"a": 1}, {"a": "b"}),
        (dict[pydantic.constr(min_length=2, max_length=3), int], {"ab": 1}, {"abcd": 1}),
        (dict[UUID, int], {AN_ID: 1}, {"a": 1}),
        (Cat, {"kind": "cat", "mother": {"kind": "cat"}}, {"kind": "cat", "mother": 1}),
        (Annotated[Dog | Bird, pydantic.Field(discriminator="kind")], {"kind": "bird"}, {"kind": "cat"}),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {"a": None},
            {"a": 1},
        ),
        ({"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"ba": 1}),
        (
            {"properties": {"format": {"not": {}}, "title": {"const": {"format": "x"}}}},
            {"title": {"format": "x"}},
            {"format": 1},
        ),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": "string", "format": "jwt"}}}, "a", 1),
        ({"minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_schemas_as_libraries_write_them(kind, right, wrong):
    schema = kind if isinstance(kind, dict) else pydantic.TypeAdapter(kind).json_schema()
    assert allowed(schema, map(json.dumps, [right, wrong])) == [json.dumps(right)]


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"enum": [1234567890123456789]}, "enum has too many digits"),
        ({"const": {"a": [2**64]}}, "const has too many digits"),
        ({"minimum": 2**63}, "minimum"),
        ({"pattern": "^(?!a)"}, "look-ahead"),
        ({"propertyNames": {"format": "email"}}, "propertyNames"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_named(tiny, schema, name):
    with pytest.raises(llamapy.Error, match=name):
        llamapy.load(tiny).stream("a", json_schema=schema)


def test_a_thousand_optional_properties(tiny):
    schema = {"properties": {f"p{i}": {"type": "null"} for i in range(1000)}, "additionalProperties": False}
    for done in llamapy.load(tiny).generate(["a", "b", "c"], seed=1, json_schema=schema | {"type": "object"}):
        assert done.text.startswith("{")
    assert allowed(schema, ['{"p3": null, "p999": null}'])


def test_a_small_schema_that_grows_without_end_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("llamapy.system.isolation.MAX_BYTES", 200 << 20)
    levels = {"d0": {"properties": {"a": {"type": "string"}}}}
    for level in range(20):
        inner = {"type": "object", "$ref": f"#/$defs/d{level}"}
        levels[f"d{level + 1}"] = {
            "allOf": [{"type": "object", "properties": {key: inner}} for key in "abcd"]
        }
    model = llamapy.load(tiny)
    with pytest.raises(llamapy.Error, match="too costly to compile: it takes over 200 MiB"):
        model.stream("a", json_schema={"$defs": levels, "$ref": "#/$defs/d20"})
    assert model.generate("a", json_schema={"const": 1}).text == "1"


def test_the_command_fails_if_the_json_is_cut_short(tmp_path, tiny):
    (tmp_path / "s.json").write_text(json.dumps(PERSON, indent=1), encoding="utf-8-sig", newline="\r\n")
    arguments = [tiny, "-i", "a", "--no-echo", "-s", 1, "--json-schema", tmp_path / "s.json"]
    jsonschema.validate(json.loads(llamapy_command(*arguments, check=True).stdout), PERSON)
    result = llamapy_command(*arguments, "--max-tokens", 5)
    assert (result.returncode, b"cut short" in result.stderr) == (1, True)
    assert b"no such file" in llamapy_command(tiny, "--json-schema", tmp_path / "missing").stderr
