"""The API, through OpenAI's own client, against what the Python API gives."""

import json
import random

import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParameters
from openai.types.shared import ErrorObject
from serving import HI, served
from support import AWKWARD, CITY, TOOL_TEMPLATES, prose, random_tokens, with_template

import llamapy
from llamapy.server import pump
from llamapy.server.bodies import ChatBody, CompletionBody

TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "In a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
OPTIONS = [
    {},
    {"temperature": 0},
    {"temperature": 1.5, "top_p": 0.5},
    {"stop": "e"},
    {"stop": ["o", "zz"]},
    {"presence_penalty": 2, "frequency_penalty": -1.5},
    {"logit_bias": {"70": 5, "1": -100}},
    {"extra_body": {"top_k": 3, "min_p": 0.1, "repeat_penalty": 1.3, "ignore_eos": True}},
]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    return with_template(tmp_path_factory.mktemp("served"), tiny, TOOL_TEMPLATES["tagged"])


@pytest.fixture(scope="module")
def model(folder):
    return llamapy.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch, served(llamapy.load(folder)) as remote:
        patch.setattr(pump, "EVENT_INTERVAL", 0)  # or so fast a model would send each reply in two events
        yield remote


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def complete(client, stream, **fields):
    """Streamed chunks are joined to a whole response."""
    if not stream:
        return client.completions.create(model="any", **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="any", **options, **fields)
    assert (last.choices, {(chunk.id, chunk.usage) for chunk in chunks}) == ([], {(last.id, None)})
    joined = {}
    for document in (chunk.to_dict() for chunk in chunks):  # but for that null, the type fits
        document["choices"][0]["finish_reason"] = document["choices"][0]["finish_reason"] or "stop"
        if not fields.get("echo"):
            Completion.model_validate(document)
    for (part,) in (chunk.choices for chunk in chunks):
        if (choice := joined.setdefault(part.index, part)) is not part:
            assert choice.finish_reason is None
            choice.text, choice.finish_reason = choice.text + part.text, part.finish_reason
            for name, values in part.logprobs or ():
                getattr(choice.logprobs, name).extend(values)
    last.choices = [joined[index] for index in sorted(joined)]
    return last


def chat(client, stream, messages=HI, **fields):
    """The client's own helper joins the chunks."""
    fields |= {"model": "any", "messages": messages}
    if not stream:
        return client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **fields
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def in_python(options):
    return {name: value for name, value in options.items() if name != "extra_body"} | options.get(
        "extra_body", {}
    )


def lenient(server, stream):
    """The client's type for a text's chunk does not allow the null `finish_reason` of all but the last."""
    return server.client(strict=not stream)


def test_every_published_parameter_is_accepted_or_deliberately_refused():
    refused = {"audio", "function_call", "functions", "moderation", "web_search_options"}
    assert refused.isdisjoint(ChatBody.model_fields) and refused <= ChatParameters.__annotations__.keys()
    ours = {"top_k", "min_p", "repeat_penalty", "ignore_eos", "skip_special_tokens", "cache_salt"}
    assert ChatBody.model_fields.keys() - ChatParameters.__annotations__.keys() == ours | {
        "chat_template_kwargs",
        "continue_final_message",
    }
    assert CompletionBody.model_fields.keys() - TextParameters.__annotations__.keys() == ours | {
        "response_format"
    }


def test_models(client):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len, client.models.retrieve("tiny")) == ("tiny", 700, card)
    with pytest.raises(openai.NotFoundError) as error:
        client.models.retrieve("owner/other")
    assert error.value.code == "model_not_found"


@both_ways
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_completion_is_python_s(server, model, stream, options):
    for prompt, seed in ("the quick", 0), ([5, 6, 7], -3), ("", 2**63):
        reply = complete(lenient(server, stream), stream, prompt=prompt, seed=seed, **options)
        done = model.generate(prompt, 16, seed=seed, **{"top_p": 1} | in_python(options))
        ((choice,), usage) = reply.choices, reply.usage
        assert (choice.text, choice.finish_reason, choice.logprobs) == (done.text, done.finish_reason, None)
        assert (usage.prompt_tokens, usage.completion_tokens) == (done.prompt_tokens, len(done.tokens))
        assert (reply.model, usage.total_tokens) == ("tiny", done.prompt_tokens + len(done.tokens))


@both_ways
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_chat_is_python_s(client, model, stream, options):
    for limit in "max_tokens", "max_completion_tokens":
        reply = chat(client, stream, seed=1, **{limit: 30}, **options)
        done, (choice,) = model.chat(HI, 30, seed=1, **in_python(options)), reply.choices
        assert (choice.message.content, choice.finish_reason) == (done.text, done.finish_reason)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            done.prompt_tokens,
            len(done.tokens),
        )


def test_a_top_p_of_zero_keeps_one_token(client, model):
    assert complete(client, False, prompt="a", top_p=0).choices[0].text == model.generate("a", 16, 0).text


@both_ways
def test_choices_differ_and_repeat(server, client, stream):
    texts = lenient(server, stream)
    reply = complete(texts, stream, prompt=["the", "quick fox"], n=3, seed=1, extra_body={"ignore_eos": True})
    found = [choice.text for choice in reply.choices]
    assert ([choice.index for choice in reply.choices], len(set(found))) == (list(range(6)), 6)
    alone = complete(texts, stream, prompt="quick fox", n=3, seed=1, extra_body={"ignore_eos": True})
    assert found[3:] == [choice.text for choice in alone.choices]
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens) == (96, 1 + alone.usage.prompt_tokens)
    assert complete(texts, stream, prompt="the", seed=2).choices[0].text not in found

    replies = [chat(client, stream, n=3, max_tokens=9, seed=seed).choices for seed in (1, 1, None, None)]
    first, again, unseeded, other = ([choice.message.content for choice in one] for one in replies)
    assert first == again and len({*first, *unseeded, *other}) > 6


@both_ways
def test_usage_counts_cached_tokens(client, stream):
    messages = [{"role": "user", "content": prose(60, seed=stream)}]
    cold, warm = (chat(client, stream, messages, max_tokens=1, n=2).usage for _ in range(2))
    assert cold.prompt_tokens_details.cached_tokens < 32
    assert warm.prompt_tokens_details.cached_tokens == (warm.prompt_tokens - 1) // 32 * 32


@both_ways
def test_text_parts_and_a_developer_s_message(client, model, stream):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i </s>"}]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": parts, "name": "u"}]
    done = model.chat([{"role": role, "content": "Hi </s>"} for role in ("system", "user")], 9, 0)
    reply = chat(client, stream, messages, max_tokens=9, temperature=0)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (done.text, done.prompt_tokens)


@both_ways
def test_a_chat_s_logprobs(client, model, stream):
    (choice,) = chat(client, stream, max_tokens=40, seed=1, logprobs=True, top_logprobs=3).choices
    done, entries = model.chat(HI, 40, seed=1, logprobs=3), choice.logprobs.content
    assert [entry.logprob for entry in entries] == [entry.logprob for entry in done.logprobs]
    assert [[top.logprob for top in e.top_logprobs] for e in entries] == [
        [*e.top.values()] for e in done.logprobs
    ]
    assert (
        bytes(byte for entry in entries for byte in entry.bytes or ()).decode(errors="replace") == done.text
    )


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("prompt", ["the quick</s> dog é🦙 fox", "the", random_tokens(300, 100)], ids=len)
def test_echo_scores_a_prompt(server, model, stream, max_tokens, prompt):
    fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "echo": True}
    reply = complete(server.client(strict=False), stream, logprobs=2, n=2, **fields)
    done = model.generate(prompt, max_tokens, 0, logprobs=2, score_prompt=True)
    text, entries = (
        prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt),
        done.prompt_logprobs + done.logprobs,
    )
    for choice in reply.choices:
        found = choice.logprobs
        assert choice.text == text + done.text
        assert found.token_logprobs == [None] + [entry.logprob for entry in entries]
        assert len(found.tokens) == len(found.text_offset) == done.prompt_tokens + len(done.tokens)
        for token, logprob, top in [
            *zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True)
        ][1:]:
            assert top[token] == logprob and len(top) in (2, 3)
        for token, offset in [*zip(found.tokens, found.text_offset, strict=True)][: done.prompt_tokens]:
            assert token.startswith(("bytes:", "<s>", "</s>")) or choice.text.startswith(token, offset)
        # But for these two nulls, which OpenAI sends too, the client's type fits.
        assert found.top_logprobs[0] is None
        found.token_logprobs[0], found.top_logprobs[0] = 0.0, {}
    Completion.model_validate(reply.to_dict())
    assert complete(lenient(server, stream), stream, **fields).choices[0].text == text + done.text


def test_a_completion_s_logprobs_and_offsets_with_sentencepiece(llama_2):
    with served(llamapy.load(llama_2)) as server:
        fields = {
            "prompt": "the dog",
            "logprobs": 0,
            "seed": 1,
            "logit_bias": dict.fromkeys(map(str, range(259)), -100),
        }
        (plain,) = complete(server.client(), False, **fields).choices
        (echoed,) = complete(server.client(strict=False), False, echo=True, **fields).choices
        assert (
            server.ask("/tokenize", {"prompt": "a"})[1]["tokens"][1:]
            == server.ask("/tokenize", {"content": "a"})[1]["tokens"]
        )
    tokens, offsets = plain.logprobs.tokens, plain.logprobs.text_offset
    assert "".join(tokens) == plain.text and offsets == [7 + len("".join(tokens[:i])) for i in range(16)]
    assert (echoed.text, echoed.logprobs.tokens[0]) == ("the dog" + plain.text, "<s>")
    assert echoed.logprobs.text_offset[:2] == [0, 0] and echoed.logprobs.text_offset[-16:] == offsets


@both_ways
def test_response_formats(client, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, "strict": True}}
    for choice in chat(client, stream, response_format=schema, n=4, seed=1).choices:
        jsonschema.validate(json.loads(choice.message.content), CITY)
    closing = {
        str(token): 100
        for token in client.post("/../tokenize", body={"content": "}"}, cast_to=object)["tokens"]
    }
    (choice,) = chat(client, stream, response_format={"type": "json_object"}, logit_bias=closing).choices
    assert (choice.message.content, choice.finish_reason) == ("{}", "stop")


def test_the_client_s_parsing_helpers(client):
    class Place(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)

    class Trip(pydantic.BaseModel):
        to: Place
        by_train: bool

    fields = {"model": "any", "messages": HI, "seed": 1}
    assert isinstance(
        client.chat.completions.parse(response_format=Trip, **fields).choices[0].message.parsed, Trip
    )
    with client.chat.completions.stream(
        tools=[openai.pydantic_function_tool(Trip)],
        tool_choice="required",
        parallel_tool_calls=False,
        **fields,
    ) as events:
        message = events.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Trip)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    assert chat(client, False, [*HI, message, result], max_tokens=1).usage.completion_tokens == 1


@both_ways
@pytest.mark.parametrize(
    ("choice", "names", "several"),
    [
        ({"tool_choice": WEATHER}, {"weather"}, False),
        ({"tool_choice": "required"}, {"weather", "clock"}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "clock"}, False),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [WEATHER]},
                }
            },
            {"weather"},
            True,
        ),
    ],
)
def test_forced_calls(client, stream, choice, names, several):
    choices = chat(client, stream, tools=TOOLS, n=24, seed=1, temperature=2, **choice).choices
    whole = [one.message for one in choices if one.finish_reason == "tool_calls"]
    calls = [call for message in whole for call in message.tool_calls]
    assert len(whole) > 12 and {message.content for message in whole} == {None}
    assert ({call.function.name for call in calls}, len(calls) > len(whole)) == (names, several)
    assert len({call.id for call in calls}) == len(calls)
    for call in calls:
        jsonschema.validate(
            json.loads(call.function.arguments), CITY if call.function.name == "weather" else {"const": {}}
        )


@both_ways
def test_a_call_that_is_cut_short_says_so(client, stream):
    fields = {"tools": TOOLS, "tool_choice": WEATHER, "seed": 1}
    (early,), (late,), (whole,) = (
        chat(client, stream, **fields, **cut).choices
        for cut in ({"max_tokens": 3}, {"max_tokens": 46}, {"stop": "days"})
    )
    assert (early.finish_reason, early.message.content, early.message.tool_calls) == ("length", "", None)
    begun, arguments = (one.message.tool_calls[0].function.arguments for one in (late, whole))
    assert (late.finish_reason, whole.finish_reason) == ("length", "tool_calls")
    assert begun and arguments.startswith(begun) and "days" in json.loads(arguments)


@both_ways
def test_calls_and_results_reach_the_template(client, model, stream):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"é": 1}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "noon"}
    sent = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    sent += [{"role": "assistant", "content": "a", "tool_calls": []}, *HI]
    meant = [
        *HI,
        {"role": "assistant", "content": '<call>\n{"name": "clock", "arguments": {"é": 1}}\n</call>\n'},
        result,
    ]
    done = model.chat([*meant, {"role": "assistant", "content": "a"}, *HI], 9, 0)
    reply = chat(client, stream, sent, tools=TOOLS, tool_choice="none", max_tokens=9, temperature=0)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (done.text, done.prompt_tokens)
    offered = chat(client, stream, sent, tools=TOOLS[:1], max_tokens=9)
    assert offered.usage.prompt_tokens == len(
        model.chat_tokens([*meant, *sent[3:4], *HI], {"tools": TOOLS[:1]})
    )
    assert isinstance(offered.choices[0].message.content, str) and not offered.choices[0].message.tool_calls


@both_ways
def test_a_trained_model_calls_a_tool_unasked(tmp_path, smollm, data, stream):
    """Its own template has no tools, so it gets Qwen's, and examples to follow."""
    template = (data / "templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text(encoding="utf-8")
    messages = []
    for city in "Rome", "Oslo", "Paris":
        function = {"name": "weather", "arguments": json.dumps({"city": city, "days": 1})}
        messages.append({"role": "user", "content": f"What is the weather in {city}?"})
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": city, "type": "function", "function": function}]}
        )
    with served(llamapy.load(with_template(tmp_path, smollm, template))) as server:
        (choice,) = chat(
            server.client(), stream, messages[:-1], tools=TOOLS, temperature=0, max_tokens=60
        ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris", "days": 1}


def test_a_model_needs_a_template_but_none_with_tools(tiny, tiny_chat):
    with served(llamapy.load(tiny_chat)) as server:
        (choice,) = chat(server.client(), True, tools=TOOLS[:1], tool_choice=WEATHER, seed=1).choices
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), CITY)
    with (
        served(llamapy.load(tiny)) as server,
        pytest.raises(openai.BadRequestError, match="no chat template"),
    ):
        chat(server.client(), False)


def test_tokenize_and_back(server, model):
    for text in AWKWARD:
        tokens = model.tokenizer.encode(text)
        for field in "prompt", "content":
            assert server.ask("/tokenize", {field: text}) == (
                200,
                {"tokens": tokens, "count": len(tokens), "max_model_len": 700},
            )
        assert server.ask("/detokenize", {"tokens": tokens})[1] == dict.fromkeys(
            ["prompt", "content"], model.tokenizer.decode(tokens)
        )


def test_a_model_s_text_cannot_break_an_event(server):
    text = "\n\ndata: [DONE]\n\n\u2028\x85\r"
    raw = (
        server.begin("/v1/completions", {"prompt": text, "echo": True, "max_tokens": 0, "stream": True})
        .getresponse()
        .read()
    )
    event, done, _ = raw.decode("ascii").split("\n\n")
    assert (json.loads(event.removeprefix("data: "))["choices"][0]["text"], done) == (text, "data: [DONE]")


def test_neutral_values_nulls_and_a_bom_change_nothing(server):
    plain = {"messages": HI, "seed": 1, "max_tokens": 9}
    neutral = dict.fromkeys(ChatParameters.__annotations__) | plain
    neutral |= {"modalities": ["text"], "store": True, "user": "u", "tools": [], "stop": "", "logit_bias": {}}
    bodies = plain, neutral, json.dumps(plain, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    first, *others = (server.ask("/v1/chat/completions", body)[1]["choices"] for body in bodies)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        *[
            ("/v1/completions", *case)
            for case in [
                ({"best_of": 3}, "best_of"),
                ({"suffix": "x"}, "suffix"),
                ({"logprobs": 21}, "logprobs"),
                ({"n": 129}, "n:"),
                ({"n": 0}, "n:"),
                ({"n": 65, "prompt": ["a", "b"]}, "at most 128"),
                ({"prompt": []}, "prompt"),
                ({"prompt": {"a": 1}}, "prompt"),
                ({"prompt": [[]]}, "no tokens"),
                ({"prompt": ["a", [300]]}, "out of range"),
                ({"prompt": [1.5]}, "whole numbers"),
                ({"prompt": [299], "echo": True}, "out of range"),
                ({"logit_bias": {"999": 1}}, "out of range"),
                ({"logit_bias": {"1": 101}}, "logit_bias"),
                ({"temperature": 2.5}, "temperature"),
                ({"stop": ["a"] * 17}, "stop"),
                ({"stop": "a" * 257}, "stop"),
                ({"max_tokens": -1}, "max_tokens"),
                ({"mirostat": 1}, "mirostat: not supported"),
                ({"prompt": "\ud800"}, "JSON"),
                ({"top_p": float("nan")}, "JSON"),
            ]
        ],
        *[
            ("/v1/chat/completions", {"messages": HI} | fields, cause)
            for fields, cause in [
                ({"messages": []}, "messages"),
                ({"messages": [{"role": "x", "content": ""}]}, "messages.0.role"),
                ({"messages": [{"role": "user"}]}, "message 1"),
                (
                    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
                    "text",
                ),
                ({"reasoning_effort": "some"}, "reasoning_effort"),
                ({"functions": []}, "functions"),
                ({"modalities": ["text", "audio"]}, "modalities"),
                ({"verbosity": "low"}, "verbosity"),
                ({"web_search_options": {}}, "web_search_options"),
                ({"top_logprobs": 2}, "needs `logprobs`"),
                ({"tool_choice": "required"}, "no `tools`"),
                ({"tool_choice": "any"}, "tool_choice"),
                ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "not among"),
                ({"tools": TOOLS * 2}, "same name"),
                ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type"),
                ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "function.name"),
                ({"response_format": {"type": "json_schema"}}, "response_format"),
                (
                    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
                    "schema",
                ),
                (
                    {
                        "response_format": {
                            "type": "json_schema",
                            "json_schema": {"schema": {"const": "x" * 200_000}},
                        }
                    },
                    "at most",
                ),
            ]
        ],
        ("/v1/completions", {"prompt": [[]] * 200_000}, "brackets"),
        ("/tokenize", {}, "either"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "at most"),
        ("/detokenize", {"tokens": [-1]}, "out of range"),
        *[
            ("/v1/completions", body, "JSON")
            for body in (b"", b"[]", b"{", b"\xff", b"[" * 10**5, "{}".encode("utf-16"))
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(server, path, fields, cause):
    status, body = server.ask(path, fields)
    error = ErrorObject.model_validate(body["error"])
    assert (status, error.type) == (400, "invalid_request_error")
    assert cause in error.message and "\n" not in error.message
    server.await_rest()


@both_ways
def test_what_does_not_fit_is_refused_and_no_turn_is_dropped(client, stream):
    turns = [{"role": role, "content": prose(90)} for role in ("user", "assistant") * 2] + HI
    for ask in (lambda: chat(client, stream, turns)), lambda: complete(client, stream, prompt="a " * 10**6):
        with pytest.raises(openai.BadRequestError, match="the context holds 700") as error:
            ask()
        assert error.value.code == "context_length_exceeded"
    reply = chat(client, stream, turns[2:], max_tokens=9999, extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 701)


def test_no_value_in_any_field_gives_a_500(server):
    rng, statuses = random.Random(0), set()
    junk = [
        None,
        True,
        -1,
        0,
        2,
        1.5,
        1e300,
        10**30,
        "",
        "a",
        "required",
        [],
        [[]],
        [None],
        [1],
        {},
        {"a": 1},
        [{}],
    ]
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    talk = [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}, *HI]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    for _ in range(700):
        path, kind, body = rng.choice(
            [
                (
                    "/v1/completions",
                    CompletionBody,
                    {"prompt": [[5], "a"], "logit_bias": {"5": 1}, "logprobs": 1, "echo": True},
                ),
                (
                    "/v1/chat/completions",
                    ChatBody,
                    {"messages": talk, "tools": TOOLS, "tool_choice": WEATHER},
                ),
                (
                    "/v1/chat/completions",
                    ChatBody,
                    {"messages": HI, "response_format": schema, "chat_template_kwargs": {"tools": 1}},
                ),
            ]
        )
        place = body = json.loads(json.dumps(body | {"max_tokens": 2}))
        key = rng.choice([*kind.model_fields] if rng.random() < 0.4 else [*body])
        while (
            isinstance(inner := place[key] if place is not body else body.get(key), dict | list)
            and inner
            and rng.random() < 0.8
        ):
            place, key = inner, rng.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
        place[key] = rng.choice(junk)
        connection = server.begin(path, body)
        response = connection.getresponse()
        assert response.status in (200, 400) and b"server_error" not in response.read(), body
        connection.close()
        statuses.add(response.status)
    assert statuses == {200, 400}
