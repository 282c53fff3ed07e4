"""Thinking stays apart from the answer, through every front end."""

import json

import pytest
import transformers
from serving import HI, served
from support import TEMPLATE, TOOL_TEMPLATES, build_parrot, llamapy_command

import llamapy

CLOCK = [{"type": "function", "function": {"name": "clock", "strict": True}}]
CALL = ["<call>\n", '{"name": "clock", "arguments": {}}', "\n</call>"]
SWITCH = "{{ '<think></think>' if enable_thinking is false }}"


def thinker(folder, answer, opening="<think>", closing="</think>", opened=False, more=""):
    template = TOOL_TEMPLATES["tagged"].replace("<s>assistant\n", "<s>assistant\n" + opening * opened + more)
    script = [*[opening] * (not opened), "\nNot <call> yet.\n", closing, *answer]
    return build_parrot(folder, script, template, [opening, closing] if opening == "[THINK]" else [])


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_python_and_the_server(tmp_path, tags, opened, calls):
    model = llamapy.load(thinker(tmp_path, CALL if calls else ["\n\nHello."], *tags, opened))
    expected = "Not <call> yet.", None if calls else "Hello.", ["clock"] * calls
    choice = "required" if calls else "auto"
    done = model.chat(HI, tools=CLOCK, tool_choice=choice)
    assert (done.reasoning, done.text or None, [call.name for call in done.tool_calls]) == expected
    assert "".join(model.stream_chat(HI, tools=CLOCK)) == done.text
    assert done.message["reasoning_content"] == done.reasoning
    with served(model) as server:
        create = server.client().chat.completions.create
        message = create(model="", messages=HI, tools=CLOCK, tool_choice=choice).choices[0].message
        deltas = [x.choices[0].delta for x in create(model="", messages=HI, tools=CLOCK, stream=True)]
    names = [call.function.name for call in message.tool_calls or ()]
    assert (message.reasoning_content, message.content, names) == expected
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == done.reasoning
    assert "".join(delta.content or "" for delta in deltas) == done.text


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    "held", [{"json_schema": {"type": "integer"}}, {"regex": r"\d+"}, {"grammar": "start: /[0-9]+/"}], ids=str
)
def test_a_schema_applies_after_the_thinking(tmp_path, opened, held):
    done = llamapy.load(thinker(tmp_path, ["42"], opened=opened)).chat(HI, **held)
    assert (done.reasoning, done.text) == ("Not <call> yet.", "42")


def test_a_stop_string_ends_only_the_answer_and_a_prompt_is_left_whole(tmp_path):
    model = llamapy.load(thinker(tmp_path, ["Yes. No."]))
    done = model.chat(HI, stop=".")
    assert (done.reasoning, done.text) == ("Not <call> yet.", "Yes")
    assert model.generate("a").text == "<think>\nNot <call> yet.\n</think>Yes. No."


@pytest.mark.parametrize("template", [{"more": SWITCH}, {"opened": True}], ids=["switch", "always"])
def test_thinking_can_be_skipped(tmp_path, template):
    model = llamapy.load(thinker(tmp_path, ["Yes."], **template))
    prompt = model.tokenizer.decode(model.chat_tokens(HI, think=False))
    assert "".join(prompt.split()).endswith("assistant<think></think>")
    with served(model) as server:
        for effort, thinks in ("none", False), ("high", True):
            (choice,) = server.ask("/v1/chat/completions", {"messages": HI, "reasoning_effort": effort})[1][
                "choices"
            ]
            assert ("reasoning_content" in choice["message"]) == thinks


def test_the_command_line_and_a_batch(tmp_path):
    folder = thinker(tmp_path / "m", ["Yes."], more=SWITCH)
    for flags, thinks in ([], True), (["--no-think"], False):
        done = llamapy_command(folder, "Well?", "--session", tmp_path / str(thinks), *flags, input=b"")
        assert (done.stdout, b"Not <call> yet." in done.stderr) == (b"Yes.\n", thinks)
        assert (
            "reasoning_content" in llamapy.load(folder).load_session(tmp_path / str(thinks)).messages[1]
        ) == thinks
    rows = [
        {"messages": HI, "think": True},
        {"messages": HI},
        {"prompt": "a"},
        {"prompt": "a", "think": True},
    ]
    rows += [{"messages": HI, "tools": CLOCK, "tool_choice": "required"}]
    lines = "\n".join(map(json.dumps, rows)).encode()
    llamapy_command("batch", folder, "-f", "-", "-o", tmp_path / "out", "--no-think", input=lines)
    thought, skipped, raw, wrong, call = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (thought["reasoning"], thought["text"], skipped["text"]) == ("Not <call> yet.", "Yes.", "Yes.")
    assert "reasoning" not in skipped and raw["text"].startswith("<think>")
    assert "'think' goes with 'messages'" in wrong["error"]
    assert (call["finish_reason"], call["tool_calls"][0]["name"]) == ("tool_calls", "clock")


HARMONY = [
    "<|channel|>analysis<|message|>",
    "Hm.",
    "<|end|>",
    "<|start|>assistant<|channel|>final<|message|>",
]


@pytest.mark.parametrize(
    ("template", "thought", "end", "options"),
    [
        ("openai-gpt-oss-120b", HARMONY, "<|return|>", {}),
        ("google-gemma-4-31B-it", ["<|channel>", "thought\nHm.", "<channel|>"], "<turn|>", {"think": True}),
        ("microsoft-Phi-3.5-mini-instruct", [], "<|end|>", {}),
    ],
)
def test_published_templates(data, tmp_path, template, thought, end, options):
    text, script = (
        (data / f"templates/recent/{template}.jinja").read_text(),
        [*thought, "Yes.", end, "Too far."],
    )
    special = [x for x in script if x.count("<") == 1] + ["<|channel|>", "<|message|>"] * (thought == HARMONY)
    # Without a last word of its own, the parrot would take the template's tags for its cue.
    folder = build_parrot(
        tmp_path,
        script,
        text + "{{ 'the' if add_generation_prompt }}",
        special,
    )
    model = llamapy.load(folder)
    done = model.chat(HI, **options)
    assert (done.reasoning, done.text) == ("Hm." * bool(thought), "Yes.")
    plain = {"role": "assistant", "content": "Yes."}
    assert model.chat_tokens([*HI, done.message, *HI]) == model.chat_tokens([*HI, plain, *HI])


def test_granite_s_frame_around_its_answer_is_left_out(tmp_path):
    script = ["<think>Hm.</think><response>", "Yes.", "</response>"]
    template = "{{ 'Use <think></think> and <response></response>' if thinking }}" + TEMPLATE
    done = llamapy.load(build_parrot(tmp_path, script, template)).chat(HI, think=True)
    assert (done.reasoning, done.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("trim", ["", "| trim"])
@pytest.mark.parametrize("begun", ["Dear", "Dear ", ""])
def test_a_final_message_is_continued_as_in_transformers(tmp_path, begun, trim):
    folder = build_parrot(tmp_path, [" Ann"], TEMPLATE.replace("m.content", f"m.content {trim}"))
    model, messages = llamapy.load(folder), [*HI, {"role": "assistant", "content": begun}]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert model.chat_tokens(messages, continue_final_message=True) == model.tokenizer.encode(expected)
    done = model.chat(messages, continue_final_message=True)
    assert (done.text, done.message["content"]) == (" Ann", begun + " Ann")
