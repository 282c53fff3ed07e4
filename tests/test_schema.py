"""Replies held to a JSON schema, checked by `jsonschema`."""

import json

import jsonschema
import pytest
from support import llamapy_command

import llamapy
from llamapy.schema import DEEPEST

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
    longest = int((DEEPEST - 1) / (2 + link.replace("REF", "{}").count("{") + 0.1 * ("required" in link)))
    assert model.generate("a", 1, seed=1, json_schema=chain(longest)).tokens
    for length in longest + 1, 30_000:
        with pytest.raises(llamapy.Error, match="too many references"):
            model.generate("a", 1, json_schema=chain(length))


def test_nor_do_references_that_read_the_same(tiny):
    links = {f"d{i}": {"$id": "urn:x/" + "a/" * i, "properties": {"p": {"$ref": "a/"}}} for i in range(400)}
    with pytest.raises(llamapy.Error, match="too many references"):
        llamapy.load(tiny).generate("a", 1, json_schema={"$defs": links})


def test_nor_do_many_properties(tiny):
    model, names = llamapy.load(tiny), [f"k{i}" for i in range(15_001)]
    assert model.generate("a", 1, json_schema={"type": "object", "required": names[1:]}).text.startswith("{")
    with pytest.raises(llamapy.Error, match="or properties"):
        model.generate(
            "a", 1, json_schema={"allOf": [{"required": names[:9000]}, {"required": names[9000:]}]}
        )


def test_the_command_fails_if_the_json_is_cut_short(tmp_path, tiny):
    (tmp_path / "s.json").write_text(json.dumps(PERSON, indent=1), encoding="utf-8-sig", newline="\r\n")
    arguments = [tiny, "-i", "a", "--no-echo", "-s", 1, "--json-schema", tmp_path / "s.json"]
    jsonschema.validate(json.loads(llamapy_command(*arguments, check=True).stdout), PERSON)
    result = llamapy_command(*arguments, "--max-tokens", 5)
    assert (result.returncode, b"cut short" in result.stderr) == (1, True)
    assert b"no such file" in llamapy_command(tiny, "--json-schema", tmp_path / "missing").stderr
