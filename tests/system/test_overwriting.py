"""Files that a command reads are never replaced, and one that changes under it is noticed."""

import json
import os
import shutil
import stat
import subprocess
import sys

import pytest
from serving import served
from support import build_hf_model, llamapy_command, random_tokens

import llamapy
from llamapy.cli import main
from llamapy.jobs.worker import Worker

posix = pytest.mark.skipif(os.name != "posix", reason="it is about POSIX's links, modes and signals")


def run(*arguments):
    return main(list(map(str, arguments)))


def rows(path, word, count=600):
    path.write_text("".join(json.dumps({"id": word, "prompt": word}) + "\n" for _ in range(count)))
    return path


@posix
def test_no_command_replaces_what_it_reads(tmp_path, tiny_chat, capsys):
    folder, prompts = shutil.copytree(tiny_chat, tmp_path / "m"), rows(tmp_path / "in", "a", 2)
    other, draft = shutil.copy(folder / "tokenizer.json", tmp_path / "z.json"), tmp_path / "draft.bin"
    (schema := tmp_path / "schema").write_text("{}")
    (empty := tmp_path / "empty").touch()
    llamapy.export(folder, draft)
    (tmp_path / "link").symlink_to(folder / "config.json")
    (tmp_path / "twin").hardlink_to(folder / "model.safetensors")
    own = [*folder.iterdir(), tmp_path / "link", tmp_path / "twin"]

    batch, export = ["batch", folder, "-f", prompts, "--force"], ["export", folder, "--force"]
    cases = [[*command, path] for path in own for command in ([*batch, "-o"], export)]
    cases += [
        [*batch, flag, x, "-o", x]
        for flag, x in [("-z", other), ("--draft", draft), ("--json-schema", schema)]
    ]
    cases += [[*export, "-z", other, other], [*export, "--dtype", "q4_0", "--calibrate", prompts, prompts]]
    cases += [["trace", folder, "-f", empty, "-o", empty]]
    for arguments in cases:
        before = arguments[-1].read_bytes()
        assert (run(*arguments), arguments[-1].read_bytes()) == (1, before)
        line = capsys.readouterr().err.splitlines()[-1]
        assert "reads this file" in line or "is the source" in line

    with prompts.open("rb") as given:
        done = llamapy_command("batch", folder, "-f", "-", "-o", prompts, "--force", stdin=given)
    assert (done.returncode, b"reads this file" in done.stderr) == (1, True)
    with pytest.raises(llamapy.Error, match="reads this file"):
        llamapy.export(folder, folder / "tokenizer.json", force=True)


def test_a_tokenizer_that_would_be_written_as_it_is_may_be_the_source_s(tmp_path, tiny_llama2c):
    folder = shutil.copytree(tiny_llama2c.parent, tmp_path / "m")
    before = (folder / "tokenizer.bin").stat()
    llamapy.export(folder / "model.bin", folder / "v1.bin", format="llama2c-v1", force=True)
    assert ((folder / "tokenizer.bin").stat().st_ino, (folder / "v1.bin").exists()) == (before.st_ino, True)


@posix
@pytest.mark.parametrize("command", ["export", "batch", "trace", "run"])
def test_every_writer_follows_a_symbolic_link_and_keeps_the_mode(tmp_path, tiny, command):
    link, target, twin = tmp_path / "link", tmp_path / "elsewhere" / "file", tmp_path / "twin"
    link.symlink_to(target)
    arguments = {
        "export": ["--force"],
        "batch": ["-f", rows(tmp_path / "in", "a", 1), "--force", "-o"],
        "trace": ["-i", "a", "-o"],
        "run": ["-i", "a", "--max-tokens", 1, "--session"],
    }[command]
    umask = os.umask(0o022)
    try:
        assert run(command, tiny, *arguments, link) == 0
        assert stat.S_IMODE(target.stat().st_mode) == (0o600 if command == "run" else 0o644)
        target.chmod(0o660)
        twin.hardlink_to(target)
        assert run(command, tiny, *arguments, link) == 0
    finally:
        os.umask(umask)
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode), twin.samefile(target)) == (
        True,
        0o660,
        False,
    )


@pytest.mark.parametrize("count", [0, 600])
def test_a_batch_answers_its_input_as_it_was_and_says_that_it_changed(
    tmp_path, tiny, monkeypatch, capsys, count
):
    source, identity = rows(tmp_path / "in", "old"), Worker.identity
    monkeypatch.setattr(Worker, "identity", lambda self: rows(source, "newer", count) and identity(self))
    assert run("batch", tiny, "-f", source, "-o", tmp_path / "out", "--max-tokens", 1) == 1
    assert "in changed while it was in use" in capsys.readouterr().err
    assert [json.loads(line)["id"] for line in (tmp_path / "out").read_text().splitlines()] == ["old"] * 600


def test_a_source_that_changes_while_it_is_read(tmp_path, tiny_gguf):
    source = shutil.copy(tiny_gguf, tmp_path / "m.gguf")

    def replace(*_):
        os.replace(shutil.copy(tiny_gguf, tmp_path / "new"), source)

    with pytest.raises(llamapy.Error, match=r"m\.gguf changed"):
        llamapy.load(source, progress=replace)
    with pytest.raises(llamapy.Error, match=r"m\.gguf changed"):
        llamapy.export(source, tmp_path / "out.bin", progress=replace)
    assert os.listdir(tmp_path) == ["m.gguf"]


def test_a_bin_with_any_weight_changed_is_refused(tmp_path, tiny):
    llamapy.export(tiny, path := tmp_path / "m.bin", "q8_0")
    whole = path.read_bytes()
    for at in range(len(whole) - 1, len(whole) // 4, -4999):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(llamapy.Error, match=r"m\.bin: the file is damaged"):
            llamapy.load(path)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough to be mapped."""
    folder = build_hf_model(tmp_path_factory.mktemp("large"), intermediate_size=9000)
    llamapy.export(folder, folder / "m.bin")
    return folder / "m.bin"


@posix
def test_a_model_that_is_written_over_stops_and_one_that_is_renamed_over_goes_on(tmp_path, large):
    path = shutil.copy(large, tmp_path / "live.bin")
    renamed, tokens = llamapy.load(path), random_tokens(9)
    os.replace(shutil.copy(large, tmp_path / "new"), path)
    written = llamapy.load(path)
    expected = written.logits(tokens)
    with served(written) as server:
        with path.open("r+b") as file:
            file.seek(5 << 20)
            file.write(bytes(1 << 20))
        for status, body in server.ask("/v1/completions", {"prompt": "a"}), server.ask("/health"):
            assert (status, body["error"]["message"].startswith("live.bin was overwritten")) == (503, True)
    for call in written.logits, lambda x: next(written.trace(x)), lambda _: written.fingerprint:
        with pytest.raises(llamapy.Error, match="overwritten"):
            call(tokens)
    assert (renamed.logits(tokens) == expected).all()


@posix
def test_a_model_that_shrinks_gives_an_error_and_another_bus_error_still_kills(tmp_path, large):
    program = """
import llamapy, mmap, os, sys
model = llamapy.load(sys.argv[1], threads=2)
model.generate("a", 2)
other = mmap.mmap(os.open(sys.argv[2], os.O_RDONLY), 0, access=mmap.ACCESS_READ)
os.truncate(sys.argv[1], 100)
try:
    model.generate("b", 2)
except llamapy.Error as error:
    print(error, flush=True)
os.truncate(sys.argv[2], 0)
other[-1]
"""
    copies = [shutil.copy(large, tmp_path / name) for name in "ab"]
    done = subprocess.run([sys.executable, "-c", program, *copies], capture_output=True, timeout=100)
    assert (done.stdout.startswith(b"a was overwritten"), done.returncode < 0) == (True, True)


def test_a_small_model_does_not_depend_on_its_file(tmp_path, tiny):
    llamapy.export(tiny, tmp_path / "m.bin")
    model = llamapy.load(tmp_path / "m.bin")
    (tmp_path / "m.bin").write_bytes(b"")
    assert model.generate("a", 9, 0) == llamapy.load(tiny).generate("a", 9, 0)
