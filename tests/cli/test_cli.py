"""The commands, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys
import venv
from dataclasses import asdict
from importlib.metadata import version

import pytest
import torch
from support import ROOT, SMOLLM, build_hf_model, build_parrot, llamapy_command, prose

import llamapy

GREEDY = ["-t", 0, "--max-tokens", 12]


@pytest.fixture(scope="module")
def model(tiny):
    return llamapy.load(tiny)


def expected(model, prompt, count=12):
    return (model.generate(prompt, count, temperature=0).text + "\n").encode()


def test_run_prints_the_prompt_and_the_continuation(tiny, model):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = llamapy_command("run", tiny, "-i", "-日本🦙", *GREEDY, env=environment)
    assert result.stdout == "-日本🦙".encode() + expected(model, "-日本🦙")


def test_steps_count_the_prompt(tiny, model):
    assert len(model.tokenizer.encode("###")) == 3
    assert llamapy_command(tiny, "-i", "###", "-n", 7, "-t", -1, "--no-echo").stdout == expected(
        model, "###", 5
    )


def test_a_prompt_file_as_windows_saves_it(tmp_path, tiny, model):
    content = "\ufeffé one\r\n\r\ntwo \r\n".encode()
    (tmp_path / "prompt.txt").write_bytes(content)
    for name in tmp_path / "prompt.txt", "-":
        result = llamapy_command(tiny, "-f", name, "--no-echo", *GREEDY, input=content)
        assert result.stdout == expected(model, "é one\n\ntwo ")


def test_the_end_of_the_context_is_reported(tiny):
    result = llamapy_command(tiny, "-i", "###", "-t", 0, "--context", 4)
    assert result.returncode == 0
    assert b"end of the context (4 tokens)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-i", "#" * 701], 1, "701 tokens, but the context holds 700"),
        (["-i", "###", "-n", 2], 1, "--max-tokens"),
        (["-i", "\udcff"], 1, "UTF-8"),
        (["-f", "-"], 1, "UTF-8"),
        (["-f", "absent\x1b\n.txt"], 1, r"absent\x1b\n.txt: No such file"),
        (["-z", "absent.bin"], 1, "absent.bin: No such file"),
        (["-t", "warm"], 2, "--temperature"),
    ],
)
def test_a_mistake_gets_one_line(tiny, model, arguments, status, message):
    result = llamapy_command(tiny, *arguments, input="text".encode("utf-16"))
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (status, b"")
    assert message in line


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_ending_early_is_quiet(tmp_path, model, ending):
    endless = build_hf_model(tmp_path, max_position_embeddings=10**7, eos_token_id=None)
    command = [sys.executable, "-m", "llamapy", endless, "-i", "a", "-n", "0", "--threads", "2"]
    command += ["--logit-bias", "1=-100"]  # </s> ends a text even though the config names no EOS
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(20)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(timeout=60) == (130 if ending == "interrupt" else 141)
        assert process.stderr.read() == b""


def test_export_info_and_bench(tmp_path, tiny):
    output = tmp_path / "new folder" / "m.bin"
    subprocess.run(
        [sys.executable, ROOT / "export/export.py", output, "--hf", tiny, "--dtype", "q4_0"], check=True
    )
    info = json.loads(llamapy_command("info", output, "--json").stdout)
    assert (info["file_bytes"], info["config"]["dim"]) == (output.stat().st_size, 72)
    assert info["weight_bytes"].keys() == {"f32", "q8_0", "q4_0"}
    assert info["kernels"].encode() in llamapy_command("info", output).stdout
    bench = json.loads(llamapy_command("bench", output, "--json", "--max-tokens", 4).stdout)
    assert (bench["prompt_tokens"], bench["new_tokens"]) == (512, 4)
    assert bench["bandwidth_share"] == pytest.approx(
        bench["decode_gb_per_second"] / bench["bandwidth_gb_per_second"]
    )


def test_tokenize(tiny, tiny_gguf, tiny_llama2c, model):
    ids = model.tokenizer.encode("the fox</s>")
    for source in tiny, tiny / "tokenizer.json", tiny_gguf:
        report = json.loads(llamapy_command("tokenize", source, "-i", "the fox</s>", "--json").stdout)
        assert report == {"ids": ids, "pieces": ["the", "Ġfox", "</s>"]}
    for source in tiny_llama2c, tiny_llama2c.with_name("tokenizer.bin"):
        lines = (
            llamapy_command("tokenize", source, "-f", "-", input=b"a\x1b\r\n").stdout.decode().splitlines()
        )
        assert [line.split() for line in lines] == [["1", "<s>"], ["262", "▁a"], ["30", "<0x1B>"]]
    assert llamapy_command("tokenize", tiny_llama2c, "-i", "a", "--no-bos").stdout.split()[0] == b"262"


def test_perplexity(tmp_path, tiny, model):
    (tmp_path / "text").write_text(prose(400) + "\n", encoding="utf-8")
    arguments = [
        "-f",
        tmp_path / "text",
        "--context",
        64,
        "--chunks",
        3,
        "--quantize",
        "q8_0",
        "--against",
        tiny,
    ]
    report = json.loads(llamapy_command("perplexity", tiny, *arguments, "--json").stdout)
    assert report == asdict(llamapy.load(tiny, quantize="q8_0").perplexity(prose(400), 64, 3, model))
    assert f"{report['kl_divergence']:.6f}".encode() in llamapy_command("perplexity", tiny, *arguments).stdout


def test_a_hub_id_runs_directly(smollm):
    result = llamapy_command(SMOLLM, "-i", "The capital of France is", "-t", 0, "--stop", ".")
    assert result.stdout == b"The capital of France is Paris\n"


def test_the_wheel_runs_elsewhere_without_torch_or_a_compiler(tmp_path, tiny, llama_2, model):
    """With the releases that pip picks for a plain install, which the test tools may hold back here."""
    pip = [sys.executable, "-m", "pip", "--retries", "1", "--timeout", "20"]
    if subprocess.run([*pip, "index", "versions", "numba"], capture_output=True).returncode:
        pytest.skip("pip cannot reach a package index")
    venv.create(tmp_path / "venv")
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    python = tmp_path / "venv/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--only-binary", ":all:", wheel], check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    command = [python.with_name("llamapy"), tiny, "-i", "a", "--no-echo", *map(str, GREEDY)]
    environment = os.environ | {"PATH": "", "LLAMAPY_CACHE": str(tmp_path)}
    assert subprocess.check_output(command, env=environment, cwd=tmp_path) == expected(model, "a")

    def plain(*arguments):
        return subprocess.run([command[0], *arguments], env=environment, cwd=tmp_path, capture_output=True)

    for arguments in [llama_2, "m.gguf"], ["m.gguf", "folder", "--format", "hf", "--dtype", "bf16"]:
        assert plain("export", *arguments).returncode == 0
    assert (
        plain("tokenize", "folder", "-i", "a").stdout == plain("tokenize", "m.gguf", "-i", "a").stdout != b""
    )
    torch.save({}, tmp_path / "ckpt.pt")
    assert b".[export]" in plain("ckpt.pt").stderr
    assert b".[serve]" in plain("serve", "m.gguf").stderr


def test_info_lists_an_end_that_only_the_vocabulary_names(tmp_path):
    folder = build_hf_model(tmp_path, eos_token_id=7)
    assert json.loads(llamapy_command("info", folder, "--json").stdout)["tokenizer"]["stop_ids"] == [1, 7]
    assert llamapy.load(folder).generate("a", 3, logit_bias={1: 100}).tokens == []


def test_a_question_follows_what_is_piped_in(tiny_chat, tiny, tmp_path):
    options = "--max-tokens", 9, "-t", 0
    expected = (
        llamapy.load(tiny_chat).chat([{"role": "user", "content": "a\nb\n\nthe dog?"}], 9, 0).text + "\n"
    )
    (tmp_path / "in").write_bytes(piped := b"\xef\xbb\xbfa\r\nb\r\n")
    assert llamapy_command("run", tiny_chat, "the dog?", *options, input=piped).stdout.decode() == expected
    from_file = llamapy_command(tiny_chat, *options, "the", "dog?", "-f", tmp_path / "in", input=b"unread")
    assert from_file.stdout.decode() == expected
    continued = llamapy.load(tiny).generate("the dog?", 9, 0).text + "\n"
    assert llamapy_command(tiny, "the dog?", *options, input=b"").stdout.decode() == continued
    assert (
        llamapy_command(tiny, "-i", "the dog?", *options, input=piped).stdout.decode()
        == "the dog?" + continued
    )
    assert llamapy_command(tiny, "a", "-i", "b").returncode == 2


def test_the_version():
    assert llamapy_command("--version").stdout.decode() == f"llamapy {version('llamapy')}\n"


def test_a_template_is_given_by_name_or_file_and_export_stores_it(tmp_path):
    folder = build_parrot(tmp_path / "m", ["Yes.", "<|im_end|", ">Too far."], template="")
    assert b"--chat-template" in llamapy_command("chat", folder, input=b"Hi").stderr
    assert llamapy_command("chat", folder, "--chat-template", "ChatML", input=b"Hi").stdout == b"Yes.\n"
    (tmp_path / "t").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    for output in tmp_path / "m.bin", tmp_path / "m.gguf":
        assert not llamapy_command("export", folder, output, "--chat-template", tmp_path / "t").returncode
        model = llamapy.load(output)
        assert model.tokenizer.decode(model.chat_tokens([{"role": "user", "content": "a"}])) == "a\n!"
    for given, cause in ("alpaca", "neither Jinja nor"), ("{% if %}", "damaged"):
        with pytest.raises(llamapy.Error, match=cause):
            llamapy.export(folder, tmp_path / "other.bin", chat_template=given)
    assert b"or one of chatml" in llamapy_command(folder, "a", "--chat-template", "alpaca", input=b"").stderr


def test_a_start_imports_only_what_it_uses(tiny_chat):
    code = (
        "import sys; from llamapy.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    )
    unused = {"asyncio", "huggingface_hub", "jinja2", "llguidance", "markdown_it", "numba", "prompt_toolkit"}
    unused |= {"pydantic", "rich", "torch", "llamapy.chat.tools"}
    for prompt in ["-i", "a"], ["Well?"]:
        command = [sys.executable, "-c", code, tiny_chat, *prompt, "--max-tokens", "1"]
        imported = set(subprocess.run(command, input="", capture_output=True, text=True).stderr.split())
        assert "numpy" in imported and not imported & unused


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_that_lands_in_a_finaliser_still_ends_the_command(name):
    code = f"""
import signal, time
from llamapy.cli.common import exit_on_signals
class Dropped:
    def __del__(self):
        signal.raise_signal(signal.{name})
exit_on_signals()
Dropped()
time.sleep(30)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + getattr(signal, name), b"")
