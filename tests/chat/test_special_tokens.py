"""Special tokens in a reply, and thinking that mentions a call."""

import re

import pytest
from serving import HI, served
from support import TEMPLATE, TOOL_TEMPLATES, build_parrot, edit_gguf, edit_json, llamapy_command

import llamapy

CLOCK = [{"type": "function", "function": {"name": "clock", "strict": True}}]
CALL = ["<call>\n", '{"name": "clock", "arguments": {}}', "\n</call>"]


def test_a_fine_tune_s_own_tokens_show_and_those_of_the_frame_on_request(tmp_path):
    script = ["<|turn|>", "It is ", "<|spam|>", "<pad>"]
    template, special = "<|turn|>" + TEMPLATE, ["<|turn|>", "<|spam|>", "<pad>"]
    folder = build_parrot(tmp_path / "m", script, template, special)
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    llamapy.export(folder, tmp_path / "m.gguf")
    for flags, options, text in (
        ([], {}, "It is <|spam|>"),
        (["--special"], {"skip_special_tokens": False}, "".join(script)),
    ):
        for model in map(llamapy.load, [folder, tmp_path / "m.gguf"]):
            assert model.chat(HI, **options).text == model.generate("a", **options).text == text
        assert llamapy_command(folder, "-i", "a", "--no-echo", *flags).stdout.decode() == text + "\n"
        with served(model) as server:
            (choice,) = server.ask("/v1/completions", {"prompt": "a", "logprobs": 0} | options)[1]["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"][-1]) == (
            text,
            len("a" + text.removesuffix("<pad>")),
        )


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_a_call_that_is_only_thought_of_is_not_made(tmp_path, opening, closing, opened, calls):
    template = TOOL_TEMPLATES["tagged"].replace("<s>assistant\n", "<s>assistant\n" + opening * opened)
    thought = [*[opening] * (not opened), "Not <call> yet.", closing]
    special = [opening, closing] if opening == "[THINK]" else []
    folder = build_parrot(tmp_path, thought + (CALL if calls else ["Hello."]), template, special)
    with served(llamapy.load(folder)) as server:
        (choice,) = server.client().chat.completions.create(model="", messages=HI, tools=CLOCK).choices
    assert choice.message.content == "".join(thought) + "Hello." * (not calls)
    assert [call.function.name for call in choice.message.tool_calls or ()] == ["clock"] * calls


HARMONY = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant", "Yes."]


@pytest.mark.parametrize(
    ("template", "reply", "end"),
    [
        ("openai-gpt-oss-120b", HARMONY, "<|return|>"),
        ("google-gemma-4-31B-it", ["<|channel>", "thought", "<channel|>", "Yes."], "<turn|>"),
        ("microsoft-Phi-3.5-mini-instruct", ["Yes."], "<|end|>"),
    ],
)
def test_a_later_family_s_thinking_stays_marked_and_its_turn_ends(data, tmp_path, template, reply, end):
    text, script = (data / f"templates/recent/{template}.jinja").read_text(), [*reply, end, "Too far."]
    model = llamapy.load(build_parrot(tmp_path, script, text, [x for x in script if "<" in x]))
    start = model.tokenizer.encode("the")  # the parrot would take the template's own tags for its cue
    assert model.stream_reply(start).result().text == "".join(reply)


@pytest.mark.parametrize(
    ("template", "thought"),
    [
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.<channel|>"),
    ],
)
def test_their_thinking_is_left_out_of_the_next_turn(data, tmp_path, template, thought):
    text = (data / f"templates/recent/{template}.jinja").read_text()
    tags = re.findall("<.*?>", thought)
    model = llamapy.load(build_parrot(tmp_path, ["Yes."], text, tags))
    prompts = [
        model.chat_tokens([*HI, {"role": "assistant", "content": x + "Yes."}, *HI]) for x in (thought, "")
    ]
    assert prompts[0] == prompts[1]


def test_the_end_of_gpt_oss_s_thinking_is_no_end_in_any_template(tmp_path):
    template = TEMPLATE.replace("</s>", "<|end|>")
    model = llamapy.load(build_parrot(tmp_path, HARMONY, template, [x for x in HARMONY if "<" in x]))
    assert model.stream_reply(model.tokenizer.encode("the")).result().text == "".join(HARMONY)


def test_suppressed_tokens_are_never_generated(tmp_path):
    folder = build_parrot(tmp_path / "m", ["<|image|>"], special=["<|image|>"])
    image = llamapy.load(folder).generate("a", 1, temperature=0).tokens
    edit_json(folder / "generation_config.json", suppress_tokens=[*image, 10**6])
    llamapy.export(folder, tmp_path / "ours.gguf")
    theirs = edit_gguf(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", {"llamapy.metadata": None})
    for source in folder, theirs:
        assert image[0] not in llamapy.load(source).generate("a", 9, temperature=0, ignore_eos=True).tokens
