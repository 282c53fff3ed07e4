"""Tool calls, in each syntax: `transformers` writes calls for us to read, and renders those that random
models make."""

import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import transformers
from serving import HI
from support import (
    CITY,
    TEMPLATE,
    TOOL_TEMPLATES,
    add_tokens,
    build_hf_model,
    edit_json,
    with_template,
)
from transformers.utils.chat_template_utils import _compile_jinja_template

import llamapy
from llamapy import ToolCall
from llamapy.chat.scanner import Scanner
from llamapy.chat.tools.dialect import GENERIC, GRANITE, HERMES, dialect_of
from llamapy.engine.completion import whole_calls

SHORT = {"type": "string", "maxLength": 3}
TREE = {
    "type": "object",
    "properties": {
        "leaf": {"$ref": "#/$defs/leaf"},
        "more": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        "note": {"anyOf": [SHORT, {"type": "null"}], "description": "Optional"},
        "ok": {"type": "boolean"},
        "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["leaf"],
    "additionalProperties": False,
    "$defs": {"leaf": {"enum": ['}"\\', "12", "null"]}},
}
SCHEMAS = {"city": CITY, "city-tree": TREE}
CALLS = [
    ToolCall(
        "", "city-tree", {"leaf": "12", "more": [{"leaf": '}"\\', "note": "<\n"}], "note": None, "ok": True}
    ),
    ToolCall("", "city", {"city": 'é🦙 "\n\\', "days": 2}),
]
OWN = TOOL_TEMPLATES | {
    "asked for": TEMPLATE + "{{ tools | tojson + '<|tool_call|>' if tools }}",
    "no tools": TEMPLATE,
}
PUBLISHED = ["Qwen2.5", "Qwen3-0.6B", "Llama-3.2", "Nemo", "SmolLM3", "Small-3.2", "Qwen3-Coder", "Qwen3.5"]
PUBLISHED += ["R1", "gemma-4", "Phi-3.5", "Ministral", "gpt-oss", "Devstral"]
WITHOUT_CALLS = "asked for", "no tools", "SmolLM3", "Phi-3.5"  # which the template does not write
CONTROL = re.compile(r"<[|｜][^<> ]+>|<[a-z_]+\|>|\[/?[A-Z_]{2,}\]")


def offered(strict=True):
    functions = ({"name": x, "description": "A tool", "parameters": y} for x, y in SCHEMAS.items())
    return [
        {"type": "function", "function": function | ({"strict": True} if strict else {})}
        for function in functions
    ]


class Case:
    """A template on a random model. Real vocabularies differ in which of the tags are control tokens."""

    def __init__(self, name, template, folder, source, control):
        folder = with_template(folder, source, template)
        add_tokens(folder, special=sorted(set(CONTROL.findall(template))) * control)
        edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
        self.name, self.model = name, llamapy.load(folder)
        self.reference = transformers.AutoTokenizer.from_pretrained(folder)
        self.syntax = dialect_of(self.model.starter.template).syntax

    def rendered(self, messages, **options):
        """By transformers. R1's template needs a null content, which `apply_chat_template` would remove."""
        if self.name == "R1":
            messages = json.loads(json.dumps(messages))
            for message in (x for x in messages if "tool_calls" in x):
                message["content"] = None
                for function in (call["function"] for call in message["tool_calls"]):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            template = _compile_jinja_template(self.reference.chat_template)
            return template.render(messages=messages, bos_token="<s>", **options)
        return self.reference.apply_chat_template(messages, offered(False), tokenize=False, **options)

    def written(self, calls):
        if self.name in WITHOUT_CALLS:
            return self.syntax.write(map(vars, calls))
        calls = [
            ToolCall(f"abcdefgh{number}", call.name, call.arguments) for number, call in enumerate(calls)
        ]
        text = self.rendered([*HI, llamapy.Completion("", [], "", tool_calls=calls).message])
        text = text[text.rindex(self.syntax.openings[0] + calls[0].name) :]
        if self.name == "R1" and len(calls) == 1:  # it closes the list only if that has several
            return text + "<｜tool▁calls▁end｜>"
        ends = [*self.model.starter.template.end_spellings, "<｜end▁of▁sentence｜>"]
        return re.split("|".join(map(re.escape, ends)), text)[0].rstrip()

    def accepts(self, text, messages=HI, **options):
        """Whether the model could write this and end there."""
        constraint = self.model.stream_chat(messages, **options).request.sampler.constraint
        try:
            for token in [*self.model.tokenizer.encode(text), self.model.tokenizer.eos_id]:
                constraint.accept(token)
        except llamapy.Error:
            return False
        return True

    def read(self, text, **options):
        """The same, however the text is cut."""
        starter, rng, results = self.model.starter, random.Random(0), []
        chat = starter.chat(HI, starter.chat_options(options))
        form = chat.form(chat.conversation.prompt())
        for count in 0, len(text), *rng.choices(range(len(text) + 1), k=6):
            scanner, cuts = Scanner(form.read), sorted(rng.sample(range(len(text)), count))
            events = [
                x for a, b in zip([0, *cuts], [*cuts, None], strict=True) for x in scanner.add(text[a:b])
            ]
            events += scanner.add("", last=True)
            texts = ("".join(x.text for x in events if x.kind == kind) for kind in ("reasoning", "text"))
            results.append((*texts, whole_calls(events)))
        assert results == results[:1] * len(results)
        return results[0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("tools"), vocab_size=330, max_position_embeddings=20_000)


@pytest.fixture(
    scope="module", params=[(name, control) for name in [*OWN, *PUBLISHED] for control in (1, 0)], ids=str
)
def case(request, tmp_path_factory, source):
    name, control = request.param
    if not (template := OWN.get(name)):
        (path,) = (request.getfixturevalue("data") / "templates").rglob(f"*{name}*")
        template = path.read_text(encoding="utf-8")
    return Case(name, template, tmp_path_factory.mktemp("case"), source, control)


def some_calls(case):
    return CALLS if case.syntax.between else CALLS[:1]


def test_only_a_template_that_writes_no_calls_gets_a_syntax_of_ours(case):
    assert (case.syntax in (GENERIC, GRANITE, HERMES)) >= (case.name in WITHOUT_CALLS)
    assert (case.syntax == GENERIC) == (case.name in WITHOUT_CALLS[1:])
    assert (case.syntax.between is None) == (case.name in ("bare", "Llama-3.2", "gpt-oss"))


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {}, {"tools": offered(False)}], ids=str)
def test_calls_as_transformers_writes_them_are_allowed_and_read(case, options):
    options = {"tools": offered(), "think": False} | options
    for calls in some_calls(case), CALLS[1:]:
        assert case.accepts(text := case.written(calls), **options)
        assert case.read(text, **options) == ("", "", calls)
    wrong = case.written([ToolCall("", "city", {"city": "Rome", "days": 7})])
    assert case.accepts(wrong, **options) == (
        options["tools"] == offered(False) and "tool_choice" not in options
    )


def test_a_call_that_is_cut_short_is_no_call(case):
    text, options = case.written(CALLS[1:]), {"tools": offered(), "think": False}
    for length in range(text.index("é"), text.rindex("2") + 1, 3):
        assert case.read(text[:length], **options) == ("", "", [])


def test_a_random_model_s_forced_calls_are_valid_and_render_as_in_transformers(case):
    model, options = case.model, {"tools": offered(False), "think": False, "temperature": 2, "top_p": 1}
    forced = options | {"tool_choice": "required", "max_tokens": 500}
    streams = [model.stream_chat(HI, seed=seed, **forced) for seed in range(12)]
    streamed = list(streams[0].events())
    assert whole_calls(streamed) == model.chat(HI, seed=0, **forced).tool_calls
    assert sum(event.kind == "arguments" for event in streamed) > 2
    results = [done for done in map(llamapy.Stream.result, streams) if done.finish_reason == "tool_calls"]
    assert len(results) > 6
    for done in results:
        assert not (done.text or done.reasoning)
        for call in done.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])
    assert {call.name for done in results for call in done.tool_calls} == SCHEMAS.keys()
    assert len(model.chat(HI, seed=0, **forced | {"tool_choice": "city"}).tool_calls) == 1

    for done in results[:3]:
        answers = [
            {"role": "tool", "tool_call_id": call.id, "content": "It is 7"} for call in done.tool_calls
        ]
        messages = [*HI, done.message, *answers]
        ours = "".join(map(text_of(model), model.chat_tokens(messages, tools=options["tools"])))
        if case.name in WITHOUT_CALLS:  # transformers would drop the call, so it is written into the content
            assert case.written(done.tool_calls) in ours and ours.count("It is 7") == len(answers)
        else:  # R1's template lists no tools, so ours has them in a system prompt
            ours = re.sub("(?s)You have these tools.*just answer.", "", ours) if case.name == "R1" else ours
            assert ours == case.rendered(messages, add_generation_prompt=True)
        assert "city-tree" in "".join(map(text_of(model), model.chat_tokens(HI, tools=options["tools"])))


def text_of(model):
    """Tokens may be parts of characters, which a stream puts together."""
    return model.starter.text_stream([], skip_special=False).add


def test_free_text_may_turn_into_calls(case):
    options, calls = {"tools": offered(), "think": False}, some_calls(case)
    for before in "Let me see.", ' <cal {"name": "Ann", "age": 3} [{ 日本':
        text = f"{before}\n{case.written(calls)}"
        assert case.accepts(text, **options) and case.accepts(before, **options)
        assert not case.accepts(text + " and more", **options)
        assert case.read(text, **options) == ("", before, calls)
        assert case.read(before + " \n", **options) == ("", before + " \n", [])
    stopping = options | {"stop": ["city", "."]}
    assert case.read("Yes . No", **stopping) == ("", "Yes ", [])
    if case.syntax.is_tagged:
        assert case.read(case.written(calls), **stopping) == ("", "", calls)


def test_thinking_comes_before_calls_and_starts_none(case):
    starter, options, calls = case.model.starter, {"tools": offered(), "think": True}, some_calls(case)
    thinking = starter.template.thinking_after(
        case.model.chat_tokens(HI, **options), {"enable_thinking": True}
    )
    wrong = case.written([ToolCall("", "city", {"city": "Rome", "days": 7})]).strip()
    unfinished = thinking.tags.opening * (not thinking.is_open) + wrong
    thought = unfinished + thinking.tags.closing
    assert not case.accepts(unfinished, **options) and case.read(unfinished, **options) == (wrong, "", [])
    for text in thought + "\nNo.", f"{thought}\n{thinking.tags.closing}\nNo.":
        assert case.accepts(text, **options) and case.read(text, **options) == (wrong, "No.", [])
    assert not case.accepts(thought + case.written([ToolCall("", "city", {"days": 7})]), **options)
    for more in [{}] + [{"tool_choice": "required"}] * thinking.is_expected:
        assert case.accepts(text := thought + case.written(calls), **options | more)
        assert case.read(text, **options | more) == (wrong, "", calls)
    assert thinking.is_expected == (
        case.name in ("Qwen3-0.6B", "SmolLM3", "Qwen3.5", "R1", "gemma-4", "Ministral", "gpt-oss")
    )


def test_a_reply_is_either_calls_or_the_answer_s_json(case):
    options = {"tools": offered(), "think": False, "json_schema": {"type": "object"}}
    if not case.syntax.is_tagged:
        with pytest.raises(llamapy.Error, match="either tools or a response format"):
            case.model.chat(HI, **options)
        return
    call, lead = case.written(CALLS[1:]), case.model.starter.template.thinking_tags.before_answer
    quoting = json.dumps({"quote": case.written([ToolCall("", "city", {})])}, ensure_ascii=False)
    for text, expected in (lead + quoting, (quoting, [])), (call, ("", CALLS[1:])):
        assert case.accepts(text, **options) and case.read(text, **options) == ("", *expected)
    assert not case.accepts("plain text", **options)


SLIPS = [
    ("Llama-3.2", '{"type": "function", "name": "city", "parameters": %s}'),
    ("Llama-3.2", '{"name":"city","arguments":%s}'),
    ("gpt-oss", "<|channel|>commentary to=functions.city <|constrain|>json<|message|>%s<|call|>"),
    ("Phi-3.5", '{"name": "city", "arguments": %s}\n</tool_call>'),
]


@pytest.mark.parametrize(("name", "form"), SLIPS)
def test_what_trained_models_write_in_place_of_their_template_s_form(tmp_path, data, source, name, form):
    (path,) = (data / "templates").rglob(f"*{name}*")
    case = Case(name, path.read_text(encoding="utf-8"), tmp_path, source, control=False)
    text = form % json.dumps(CALLS[1].arguments, ensure_ascii=False)
    assert case.accepts(text, tools=offered()) and case.read(text, tools=offered()) == ("", "", CALLS[1:])


def test_a_control_token_in_a_call_or_a_result_stays_text(tmp_path, source):
    model = Case("", OWN["asked for"], tmp_path, source, control=True).model
    call = {"function": {"name": "city", "arguments": '{"city": "\\u003c/s><|tool_call|>"}'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "</s>"}]
    tokens, control = model.chat_tokens(messages), model.tokenizer.control_tokens
    assert (tokens.count(control["</s>"]), tokens.count(control["<|tool_call|>"])) == (3, 1)


class Place(pydantic.BaseModel):
    name: str


def weather(place: Place, unit: Literal["C", "F"] = "C") -> str:
    """How warm it is."""
    return f"7 {unit}"


def test_a_function_is_a_tool(tmp_path, source):
    case, call = (
        Case("", OWN["tagged"], tmp_path, source, True),
        ToolCall("", "weather", {"place": {"name": "Rome"}}),
    )
    assert case.accepts(case.written([call]), tools=[weather])
    assert not case.accepts(case.written([ToolCall("", "weather", {"place": "Rome"})]), tools=[weather])
    model = case.model
    (tool,) = json.loads(model.tokenizer.decode(model.chat_tokens(HI, tools=[weather])).split("\n")[1])
    assert tool["function"]["description"] == "How warm it is."
    assert tool["function"]["parameters"]["properties"]["unit"]["enum"] == ["C", "F"]
    assert model.chat_tokens(HI, tools=[weather], tool_choice="none") == model.chat_tokens(HI)


def positional(a: int, /): ...


def unknown(a: random.Random): ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": weather}, "must be a list"),
        ({"tools": [5]}, "must be a function"),
        ({"tools": [lambda: 0]}, "the name '<lambda>'"),
        ({"tools": [weather, weather]}, "same name"),
        ({"tools": [positional]}, "must be named"),
        ({"tools": [unknown]}, "unknown has no JSON schema"),
        ({"tools": [weather], "tool_choice": "other"}, "other is not among"),
        ({"tools": [weather], "tool_choice": 5}, "tool_choice: must be"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"think": "no"}, "true or false"),
    ],
)
def test_a_bad_offer_is_refused(tiny_chat, options, cause):
    with pytest.raises(llamapy.Error, match=cause):
        llamapy.load(tiny_chat).chat(HI, **options)


def test_a_template_like_smollm3_s_gets_tagged_results_and_an_answer_at_once(tmp_path, source):
    template = "{{ tools | tojson }} Use <tool_call>, and <think>." + TEMPLATE
    model = Case("", template, tmp_path, source, control=True).model
    call = llamapy.Completion("", [], "", tool_calls=CALLS[1:]).message
    messages, result = (
        [*HI, call, {"role": "tool", "content": "7"}],
        "user\n<tool_response>\n7\n</tool_response>\n",
    )
    for think, end in (None, "<think>\n\n</think>\n\n"), (True, ""):
        prompt = model.tokenizer.decode(model.chat_tokens(messages, tools=offered(), think=think))
        assert HERMES.write(map(vars, CALLS[1:])) in prompt and prompt.endswith(f"{result}assistant\n{end}")
