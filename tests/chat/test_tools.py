"""Tool calls: learning a template's style, holding random models to it, and reading the text back."""

import json
import random
import shutil

import jsonschema
import pytest
import tokenizers
from support import CITY, TOOL_TEMPLATES, with_template

import llamapy
from llamapy.chat.special_tokens import Thinking
from llamapy.chat.tools.grammar import reply_grammar
from llamapy.chat.tools.reader import CallReader
from llamapy.chat.tools.style import CallStyle

TREE = {
    "type": "object",
    "properties": {
        "leaf": {"$ref": "#/$defs/leaf"},
        "more": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    },
    "required": ["leaf"],
    "additionalProperties": False,
    "$defs": {"leaf": {"enum": ['}"\\', "</call>", {"name": "city", "arguments": {}}]}},
}
TOOLS = {"city": CITY, "city-tree": TREE}
STYLES = {
    "tagged": ("<call>\n", "arguments", "\n</call>\n<call>\n", "\n</call>"),
    "bare": ("", "parameters", None, ""),
    "listed": ("[CALLS][", "arguments", ", ", "]"),
    "control tags": ("<|call|>\n", "arguments", "\n<|done|>\n<|call|>\n", "\n<|done|>"),
}
PUBLISHED = {
    "Qwen2.5": ("<tool_call>\n", "arguments", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "Qwen3": ("<tool_call>\n", "arguments", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "Llama-3.2": ("", "parameters", None, ""),
    "Mistral-Nemo": ("[TOOL_CALLS][", "arguments", ", ", "]"),
}


def style_of(model):
    return CallStyle.of(model.chat_template, model.tokenizer)


def parts_of(style):
    return style.opening, style.key, style.between, style.closing


def load(folder, tiny, template, control=("[CALLS]", "<|call|>", "<|done|>")):
    path = with_template(folder, tiny, template) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.add_special_tokens(list(control))
    tokenizer.add_tokens(["<call>", "</call>"])  # as Qwen's tags are: single tokens, but text
    tokenizer.save(str(path))
    return llamapy.load(path.parent)


@pytest.fixture(scope="module", params=STYLES)
def model(request, tmp_path_factory, tiny):
    model = load(tmp_path_factory.mktemp("tools"), tiny, TOOL_TEMPLATES[request.param])
    assert parts_of(style_of(model)) == STYLES[request.param]
    return model


def read(style, text, rng, after_text=True, thinking=None):
    """In random pieces."""
    reader, content, calls = CallReader(style.triggers(TOOLS), after_text, thinking), "", []
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text))))
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        new, parts = reader.add(text[start:stop], last=stop is None)
        content += new
        for part in parts:
            calls += [[part.name, ""]] if part.name else []
            calls[part.index][1] += part.arguments
    assert reader.complete == bool(calls)
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def accepts(model, grammar, text):
    """Whether a model could write this and end there."""
    constraint = model.stream_reply([5], grammar)._request.sampler.constraint
    try:
        for token in [*model.tokenizer.encode(text), model.tokenizer.eos_id]:
            constraint.accept(token)
    except llamapy.Error:
        return False
    return True


def written(style, *calls):
    objects = [
        f"{style.head(name)} {json.dumps(arguments, ensure_ascii=False)}}}" for name, arguments in calls
    ]
    return style.opening + (style.between or "").join(objects) + style.closing


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_styles_of_published_templates(tmp_path, data, tiny, name):
    (path,) = (data / "templates").glob(f"*{name}*")
    model = load(
        tmp_path, tiny, path.read_text(encoding="utf-8"), ["[TOOL_CALLS]", "<|eot_id|>", "<|im_end|>"]
    )
    assert parts_of(style_of(model)) == PUBLISHED[name]


def test_templates_without_json_calls_have_no_style(tmp_path, tiny, tiny_chat):
    assert style_of(llamapy.load(tiny_chat)) is None
    tagged = TOOL_TEMPLATES["tagged"]
    for template in tagged.replace("tools | tojson", "''"), tagged.replace('{"name"', "name"):
        assert style_of(llamapy.load(with_template(tmp_path, tiny, template))) is None
        shutil.rmtree(tmp_path / "m")


@pytest.mark.parametrize("parallel", [False, True])
def test_a_random_model_makes_valid_calls_when_it_must(model, parallel):
    style, rng = style_of(model), random.Random(0)
    grammar = reply_grammar(style, TOOLS, True, parallel, None)
    results = [model.stream_reply([5], grammar, seed=seed, temperature=2, top_p=1) for seed in range(40)]
    replies = [read(style, one.result().text, rng) for one in results if one.result().finish_reason == "stop"]
    assert len(replies) > 25
    for content, calls in replies:
        assert content == ""
        for name, arguments in calls:
            jsonschema.validate(arguments, TOOLS[name])
    counts = {len(calls) for _, calls in replies}
    assert (min(counts), max(counts) > 1) == (1, parallel and style.between is not None)
    assert {name for _, calls in replies for name, _ in calls} == TOOLS.keys()


def test_free_text_may_turn_into_calls_which_are_then_held_to_the_schema(model):
    style, rng = style_of(model), random.Random(0)
    grammar, tokenizer = reply_grammar(style, TOOLS, False, True, None), model.tokenizer
    calls = [("city-tree", {"leaf": '}"\\'}), ("city", {"city": "é🦙", "days": 2})][
        : 2 if style.between else 1
    ]
    for before in "", "Let me see.", ' <cal {"name": "Ann", "age": 3} [{ 日本':
        text = before + "\n" * bool(before) + written(style, *calls)
        assert accepts(model, grammar, text) and accepts(model, grammar, before)
        assert not accepts(model, grammar, text + " and more")
        assert not accepts(model, grammar, before + written(style, ("city", {"city": 5})))
        for _ in range(30):
            assert read(style, tokenizer.decode(tokenizer.encode(text)), rng) == (before, calls)
            assert read(style, before + " \n", rng) == (before + " \n", [])
    unknown = written(style, ("other", {}))
    assert accepts(model, grammar, unknown) == (style.opening == "")  # where it is only text


@pytest.mark.parametrize("is_open", [False, True])
def test_the_grammar_and_the_reader_leave_thinking_alone(model, is_open):
    style, rng, thinking = style_of(model), random.Random(0), Thinking("<think>", "</think>", is_open)
    grammar, call = (
        reply_grammar(style, TOOLS, False, True, None, thinking),
        ("city", {"city": "Rome", "days": 1}),
    )
    wrong = written(style, ("city", {"city": 5}))
    unfinished = "\n<think>" * (not is_open) + model.tokenizer.control_pattern.sub("", wrong)
    thought = unfinished + "</think>"
    cases = [(unfinished, []), (thought + " No.", []), (thought, [call])]
    cases += [] if is_open else [("", [call]), ("<thin", []), ("It is a <think>", [call])]
    for content, calls in cases:
        text = content + (written(style, *calls) if calls else "")
        assert accepts(model, grammar, text)
        shown = model.tokenizer.decode(model.tokenizer.encode(text))
        for _ in range(20):
            assert read(style, shown, rng, thinking=thinking) == (content, calls)
    assert not accepts(model, grammar, thought + wrong)


def test_the_usual_slips_of_a_bare_call_are_read(tmp_path, tiny):
    model = load(tmp_path, tiny, TOOL_TEMPLATES["bare"])
    style, arguments = style_of(model), {"city": "Rome", "days": 1}
    for head in '{"type": "function", "name": "city", "parameters":', '{"name":"city","arguments":':
        text = f"{head} {json.dumps(arguments)}}}"
        assert accepts(model, reply_grammar(style, TOOLS, False, True, None), text)
        assert read(style, text, random.Random(0)) == ("", [("city", arguments)])


def test_a_reply_is_either_calls_or_the_answer_s_json(model):
    style, answer = style_of(model), {"type": "object"}
    if not style.tag:
        with pytest.raises(llamapy.Error, match="either tools or a response format"):
            reply_grammar(style, TOOLS, False, True, answer)
        return
    grammar, call = reply_grammar(style, TOOLS, False, True, answer), ("city", {"city": "Rome", "days": 1})
    quoting = json.dumps({"quote": written(style, call)})
    for text, expected in (quoting, (quoting, [])), (written(style, call), ("", [call])):
        assert accepts(model, grammar, text)
        assert read(style, text, random.Random(0), after_text=False) == expected
    assert not accepts(model, grammar, "plain text")
