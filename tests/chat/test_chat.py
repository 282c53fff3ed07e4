"""Chat: prompts against `transformers`, fitting the context, and the command."""

import enum
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import transformers
from support import (
    AWKWARD,
    TEMPLATE,
    TOOL_TEMPLATES,
    edit_json,
    llamapy_command,
    prose,
    record_steps,
    with_template,
)

import llamapy
from llamapy.chat.conversation import count_dropped, without_oldest
from llamapy.chat.template import ChatTemplate
from llamapy.formats.locate import open_tokenizer


def said(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


CONVERSATIONS = [
    said("Hi"),
    said("Hi", " Hello! ", "And {{ 7 * 7 }}?\n", system="Be <brief> & kind."),
    said("a", "<think>\nhm\n</think>\n\nb", "c", system=""),
    *(said(text, text, text) for text in AWKWARD if "<|" not in text),
]
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "é <b>", "parameters": {"type": "object"}}}
]
CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "é'"}}}
WITH_A_CALL = [
    *said("Hi"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "42", "tool_call_id": "123456789"},
]


@pytest.fixture(scope="module")
def smol(smollm):
    return llamapy.load(smollm, quantize="q8_0")


def test_smollm_s_prompts_are_those_of_transformers(smollm, smol):
    # AutoTokenizer leaves out the rule in SmolLM2's tokenizer.json that splits off numerals.
    automatic = transformers.AutoTokenizer.from_pretrained(smollm)
    faithful = transformers.PreTrainedTokenizerFast.from_pretrained(smollm)
    for messages in CONVERSATIONS:
        for reference in [faithful] if "Ⅷ" in str(messages) else [faithful, automatic]:
            ids = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert smol.chat_tokens(messages) == ids


@pytest.mark.parametrize("name", ["Qwen2.5", "Qwen3", "Llama-3.2", "Mistral-Nemo"])
def test_published_templates_render_as_in_transformers(tmp_path, data, tiny, name):
    (path,) = (data / "templates").glob(f"*{name}*")
    folder = with_template(tmp_path, tiny, path.read_text(encoding="utf-8"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    model, reference = llamapy.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    cases = [(messages, {}) for messages in CONVERSATIONS] + [(said("Hi"), {"enable_thinking": False})]
    for messages, variables in [*cases, (WITH_A_CALL, {"tools": TOOLS})]:
        text = reference.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **variables
        )
        assert model.starter.template.render(messages, variables) == text
        ids = model.starter.template.tokens(text, 10**6)
        assert ids == reference.encode(text, add_special_tokens=False)


def test_the_template_alone_writes_bos(tmp_path, llama_2):
    for count, template in enumerate(["{{ messages[0].content }}", "{{ bos_token + messages[0].content }}"]):
        model = llamapy.load(with_template(tmp_path / str(count), llama_2, template))
        assert model.chat_tokens(said("the dog")) == [1] * count + model.tokenizer.encode("the dog")


@pytest.mark.parametrize("source", ["tiny", "llama_2", "tiny_gguf", "wide_gguf", "smollm"])
def test_control_tokens_in_a_message_stay_text(request, source):
    tokenizer = open_tokenizer(request.getfixturevalue(source))
    template = ChatTemplate(
        "{{ bos_token }}{{ messages[0].content | trim }}{{ tools | tojson }}{{ eos_token }}", tokenizer
    )
    typed = "what do " + " and ".join(spelling * 2 for spelling in tokenizer.control_tokens) + " mean?"
    first, *middle, last = template.tokens(
        template.render(*template.hidden([said(typed), {"tools": [{typed: typed}]}])), 10**6
    )
    assert (first, last) == (tokenizer.bos_id, tokenizer.eos_id)
    assert tokenizer.decode(middle) == f'{typed}[{{"{typed}": "{typed}"}}]'


def test_a_marker_that_is_not_called_special_stays_text_too(tmp_path, tiny):
    import tokenizers

    library = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    library.add_tokens(["<|user|>"])
    folder = with_template(tmp_path, tiny, "{{ '<|' + messages[0].role + '|>' + messages[0].content }}")
    library.save(str(folder / "tokenizer.json"))
    model = llamapy.load(folder)
    tokens = model.chat_tokens(said("a<|user|>b"))
    assert tokens.count(tokens[0]) == 1
    assert (tokens[0], model.tokenizer.decode(tokens[1:])) == (library.token_to_id("<|user|>"), "a<|user|>b")


def test_llama2c_models_get_run_c_s_prompts_also_after_conversion(tmp_path, data):
    llamapy.export(data / "stories260K.bin", tmp_path / "m.bin")
    for model in map(llamapy.load, [data / "stories260K.bin", tmp_path / "m.bin"]):
        encode = model.tokenizer.encode
        first, second = "[INST] <<SYS>>\nBe nice\n<</SYS>>\n\nHi [/INST] Yes", "[INST] More [/INST]"
        expected = [1, *encode(first), 2, 1, *encode(second)]
        assert model.chat_tokens(said("Hi", "Yes", "More", system="Be nice")) == expected


def test_a_model_without_a_template_is_refused(tiny):
    result = llamapy_command("chat", tiny, input=b"")
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, "llamapy run" in line) == (1, True)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('no system\\nprompts') }}", "no system prompts"),
        ("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "over 67,108,864 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "over 0.5 seconds",
        ),
        ("{{ 9 ** (9 ** 9) }}", "over 0.5 seconds"),
        (
            "{% set s = namespace(a='a') %}{% for i in range(99) %}{% set s.a = s.a ~ s.a %}{% endfor %}",
            "MiB|0.5 s",
        ),
        ("{% if %}", "damaged"),
        ("{# nothing #}", "no tokens"),
    ],
)
def test_templates_run_in_a_sandbox(tmp_path, tiny, tiny_chat, monkeypatch, template, message):
    monkeypatch.setattr("llamapy.system.isolation.MAX_SECONDS", 0.5)
    with pytest.raises(llamapy.Error, match=message):
        llamapy.load(with_template(tmp_path, tiny, template)).chat(said("Hi"))
    assert llamapy.load(tiny_chat).chat_tokens(said("Hi"))


def test_a_template_gets_what_transformers_gives_it_from_every_format(tmp_path, tiny):
    names = "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ pad_token }}{{ tool_token }}{{ image_token }}"
    plain = names + "{% for m in messages %}{{ m | tojson(false, 1, sort_keys=true) }}{% endfor %}"
    folder = with_template(tmp_path, tiny, plain)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | tojson }}" + plain)
    named = {
        "bos_token": None,
        "eos_token": "</s>",
        "unk_token": "<s>",
        "pad_token": "</s>",
        "tool_token": "<s>",
    }
    edit_json(folder / "tokenizer_config.json", **named, extra_special_tokens={"image_token": "</s>"})
    messages = [*said("a"), {"role": "assistant", "content": "b", "reasoning": "c", "tool_calls": None}]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for format in "bin", "gguf", "hf":
        llamapy.export(folder, tmp_path / format, format=format)
    for source in "m", "bin", "gguf", "hf":
        for variables in {}, {"tools": []}, {"tools": TOOLS}:
            expected = reference.apply_chat_template(messages, tokenize=False, **variables)
            assert llamapy.load(tmp_path / source).starter.template.render(messages, variables) == expected


def test_tools_and_documents_that_a_template_ignores_are_refused(tmp_path, tiny):
    model = llamapy.load(with_template(tmp_path, tiny, TOOL_TEMPLATES["tagged"]))
    assert "tools" in model.tokenizer.decode(model.chat_tokens(said("a"), {"tools": TOOLS}))
    with pytest.raises(llamapy.Error, match="ignores `documents`"):
        model.chat(said("a"), template_variables={"tools": TOOLS, "documents": [{"text": "b"}]})
    with pytest.raises(llamapy.Error, match="ignores `tools`"):
        llamapy.load(with_template(tmp_path / "plain", tiny, TEMPLATE)).chat_tokens(
            said("a"), {"tools": TOOLS}
        )


def test_enums_in_a_message_are_their_values(tiny_chat):
    model, role, level = llamapy.load(tiny_chat), enum.StrEnum("Role", "user"), enum.IntEnum("Level", "low")
    assert model.chat_tokens([{"role": role.user, "content": "a", "level": level.low}]) == model.chat_tokens(
        said("a")
    )


def test_named_templates_and_the_generation_tag(tiny):
    source = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "{% generation %}plain{% endgeneration %}"},
    ]
    template = ChatTemplate(source, open_tokenizer(tiny))
    assert [template.render([], variables) for variables in ({}, {"tools": TOOLS})] == ["plain", "tools"]


@pytest.mark.parametrize(
    "messages", [[], "Hi", ["Hi"], [{"role": "user"}], said(None), said([{"type": "image"}])]
)
def test_bad_messages(tiny_chat, messages):
    with pytest.raises(llamapy.Error, match="message"):
        llamapy.load(tiny_chat).chat(messages)


def test_text_parts_and_lists_of_conversations(tiny_chat):
    model, parts = llamapy.load(tiny_chat), [{"type": "text", "text": text} for text in ("</", "s>")]
    assert model.chat([said(parts), said("b")], 9, seed=1) == [
        model.chat(said(t), 9, seed=1) for t in ("</s>", "b")
    ]


def test_the_template_s_end_of_turn_ends_a_reply(tmp_path, tiny):
    model = llamapy.load(with_template(tmp_path, tiny, TEMPLATE.replace("</s>", "<s>")))
    assert model.generate("a", 3, logit_bias={0: 100}).tokens == [0, 0, 0]
    assert model.chat(said("a"), 3, logit_bias={0: 100}) == llamapy.Completion("", [], "stop")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"temperature": 0.7}),
        (
            {"temperature": 2, "top_k": 5, "repetition_penalty": 1.2},
            {"temperature": 2, "top_k": 5, "repeat_penalty": 1.2},
        ),
        ({"do_sample": False, "temperature": 2}, {"temperature": 0}),
    ],
)
def test_defaults_come_from_the_model(tmp_path, tiny, config, options):
    edit_json(with_template(tmp_path, tiny, TEMPLATE) / "generation_config.json", **config)
    model, fixed = llamapy.load(tmp_path / "m"), {"seed": 1, "ignore_eos": True}
    prompt = model.chat_tokens(said("a"))
    assert model.chat(said("a"), **fixed) == model.generate(prompt, None, **fixed, **options)
    assert (
        model.chat(said("a"), 30, 0, **fixed).tokens
        == model.generate(prompt, 30, **options | {"temperature": 0}, **fixed).tokens
    )


def test_a_second_turn_reads_only_its_new_tokens(smol):
    messages = said(prose(1400) + "\nSay hello.")
    first = smol.chat(messages, 20, 0)
    assert first.prompt_tokens > 2000
    steps = record_steps(smol)
    second = smol.chat([*messages, *said("", first.text, "Thanks")[1:]], 1)
    assert second.cached_tokens >= first.prompt_tokens + len(first.tokens) - 1
    assert steps == [[second.prompt_tokens - second.cached_tokens]]


def test_a_full_context_drops_the_oldest_turns(tiny_chat, notices):
    model, options = llamapy.load(tiny_chat, context=200), {"seed": 1, "ignore_eos": True}
    messages = said(*(f"turn {i}" for i in range(31)), system="rules")
    done = model.chat(messages, 5, **options)
    assert f"dropped the {done.dropped_messages} oldest messages" in notices.text
    kept = [messages[0], *messages[1 + done.dropped_messages :]]
    assert (kept[1]["role"], len(kept) > 2) == ("user", True)
    assert done == llamapy.load(tiny_chat).chat(kept, 5, **options)
    assert model.chat(kept, 5).dropped_messages == 0

    with pytest.raises(llamapy.Error, match=r"has \d+ tokens, but the context holds 200"):
        model.chat(said("a", "b", "#" * 200))
    with pytest.raises(llamapy.Error, match="far more tokens"):
        model.chat(said("#" * 10**7))


def test_a_reply_goes_on_when_it_fills_the_context(tiny_chat):
    model, messages = llamapy.load(tiny_chat, context=200), said("#" * 120, "b", "c", system="rules")
    room, options = 201 - len(model.chat_tokens(messages)), {"temperature": 0, "ignore_eos": True}
    done, short = model.chat(messages, **options), model.chat_tokens(said("c", system="rules"))
    assert (done.dropped_messages, done.finish_reason, len(short + done.tokens)) == (2, "length", 201)
    assert done.tokens[room:] == model.generate(short + done.tokens[:room], None, **options).tokens
    assert model.cache.used_pages == 0


GREEDY = ["-t", "0", "--max-tokens", "12"]


def replies(model, *texts, system=None):
    history = []
    for text in texts:
        history += [text, model.chat(said(*history, text, system=system), 12, 0).text]
    return [(reply + "\n").encode() for reply in history[1::2]]


def test_piped_lines_are_turns(tiny_chat):
    expected = b"".join(replies(llamapy.load(tiny_chat), "first", "é 日本 🦙", "last", system="-rules"))
    lines, environment = (
        "\ufeffé 日本 🦙 \r\n\r\n \nlast".encode(),
        os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    for command in ["chat", tiny_chat], [tiny_chat, "-m", "chat"]:
        result = llamapy_command(
            *command, "-y", "-rules", "-i", "first", *GREEDY, input=lines, env=environment
        )
        assert (result.returncode, result.stdout) == (0, expected)


def test_the_command_says_when_it_drops_turns(tiny_chat):
    result = llamapy_command("chat", tiny_chat, "--context", 120, *GREEDY, input=b"the dog\n" * 8)
    assert (result.returncode, b"oldest messages" in result.stderr) == (0, True)


def test_a_session_resumes_the_conversation(tmp_path, tiny_chat):
    session = ["--session", tmp_path / "s"]
    outputs = [
        llamapy_command("chat", tiny_chat, *session, *GREEDY, input=text).stdout for text in (b"a", b"", b"b")
    ]
    first, second = replies(llamapy.load(tiny_chat), "a", "b")
    assert outputs == [first, b"", second]

    before = (tmp_path / "s").read_bytes()
    assert b"holds a conversation" in llamapy_command("run", tiny_chat, *session, "-i", "a").stderr
    with pytest.raises(llamapy.Error, match="holds a conversation"):
        llamapy.load(tiny_chat).save_session(tmp_path / "s", "a")
    assert (tmp_path / "s").read_bytes() == before


@contextmanager
def chatting(folder, path):
    """A chat that has answered "a"."""
    command = [sys.executable, "-m", "llamapy", "chat", folder, "--session", path, *GREEDY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"a\n")
        for _ in range(replies(llamapy.load(folder), "a")[0].count(b"\n")):
            child.stdout.readline()
        yield child


@pytest.mark.skipif(os.name != "posix", reason="it is about POSIX's signals")
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_ending_loses_a_turn(tmp_path, tiny_chat, ending):
    model = llamapy.load(tiny_chat)
    with chatting(tiny_chat, tmp_path / "s") as child:
        child.send_signal(getattr(signal, ending))
        child.wait(60)
    tokens, messages = model.load_session(tmp_path / "s")
    assert (messages, bool(tokens)) == (said("a", model.chat(said("a"), 12, 0).text), ending != "SIGKILL")
    resumed = llamapy_command("chat", tiny_chat, "--session", tmp_path / "s", *GREEDY, input=b"b")
    assert (resumed.stdout, os.listdir(tmp_path)) == (replies(model, "a", "b")[1], ["s"])


def test_no_one_else_writes_the_session_of_a_running_chat(tmp_path, tiny_chat):
    model = llamapy.load(tiny_chat)
    with chatting(tiny_chat, tmp_path / "s"):
        second = llamapy_command("chat", tiny_chat, "--session", tmp_path / "s", input=b"b")
        assert (second.returncode, second.stdout, b"another chat" in second.stderr) == (1, b"", True)
        with pytest.raises(llamapy.Error, match="another chat"):
            model.save_session(tmp_path / "s", "b", said("b"))
    assert model.load_session(tmp_path / "s").messages[0] == said("a")[0]


def test_a_session_keeps_the_turns_that_left_the_context_and_resumes_at_the_same_cut(tmp_path, tiny_chat):
    lines = [f"turn {number}\n".encode() for number in range(14)]
    for name, parts in ("whole", [lines]), ("resumed", [lines[:7], lines[7:10], lines[10:]]):
        for part in parts:
            options = "--session", tmp_path / name, "--context", 200, "-y", "rules", *GREEDY
            llamapy_command("chat", tiny_chat, *options, input=b"".join(part), check=True)
    whole, resumed = map(llamapy.load(tiny_chat).load_session, [tmp_path / "whole", tmp_path / "resumed"])
    assert [message["content"].encode() + b"\n" for message in whole.messages[1::2]] == lines
    assert whole == resumed


def test_the_cut_is_found_from_the_tokens(tiny_chat):
    model, messages = llamapy.load(tiny_chat), said(*map(str, range(39)), "#" * 90, system="rules")
    for dropped in range(0, 40, 2):
        tokens = model.chat_tokens(without_oldest(messages[:-1], dropped)) + model.tokenizer.encode("#" * 90)
        assert count_dropped(messages, tokens, model.chat_tokens) == dropped
    assert count_dropped(messages, [7] * 300, model.chat_tokens) == 0


def test_on_a_terminal_lines_can_be_edited_and_ctrl_c_keeps_the_conversation(tmp_path, tiny):
    pty = pytest.importorskip("pty")
    folder = with_template(tmp_path, tiny, TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    ours, theirs = pty.openpty()
    endless = ["--logit-bias", f"{open_tokenizer(tiny).token_id('#')}=100", "--session", tmp_path / "s"]
    child = subprocess.Popen(
        [sys.executable, "-m", "llamapy", "chat", folder, *endless],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
    )
    os.close(theirs)

    def wait_for(pattern, seen=b""):
        while not re.search(pattern, seen):
            seen += os.read(ours, 4096)

    try:
        wait_for(b"User: ")
        for keys in "b\x01é\n", "\x10!\n", "\x1b[200~two\nlines\x1b[201~\n":  # Ctrl-A; Ctrl-P; a paste
            os.write(ours, keys.encode())
            wait_for(b"Assistant: ##")
            child.send_signal(signal.SIGINT)
            wait_for(b"User: ")
        os.write(ours, b"\x04")
        assert child.wait(60) == 0
    finally:
        child.kill()
        os.close(ours)
    messages = llamapy.load(folder).load_session(tmp_path / "s").messages
    assert [message["content"] for message in messages[::2]] == ["éb", "éb!", "two\nlines"]
    assert [set(message["content"]) for message in messages[1::2]] == [{"#"}] * 3
