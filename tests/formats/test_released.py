"""What users have stored with a released version opens whole."""

import json
import shutil

import pytest
from support import llamapy_command

import llamapy

RELEASES = ["c1b7cf6"]


@pytest.fixture(params=RELEASES)
def release(request, data):
    folder = data / "released" / request.param
    return folder, json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def test_models_give_their_text_also_when_exported_again(tmp_path, release):
    folder, expected = release
    assert sorted(expected["texts"]) == sorted(path.name for path in folder.glob("*.bin"))
    for name, text in expected["texts"].items():
        llamapy.export(folder / name, tmp_path / name)
        old, new = llamapy.load(folder / name), llamapy.load(tmp_path / name)
        assert old.generate("Once upon a time", 60, 0).text.startswith(text)
        assert (new.fingerprint, new.metadata) == (old.fingerprint, old.metadata)


def test_a_chat_opens_with_its_cache_and_goes_on(tmp_path, release):
    (folder, expected), path = release, tmp_path / "chat.kv"
    model = llamapy.load(folder / "q8_0.bin")
    assert model.load_session(folder / "chat.kv") == (expected["tokens"], expected["messages"])
    assert model.generate([*expected["tokens"], 5], 1).cached_tokens == len(expected["tokens"])

    shutil.copyfile(folder / "chat.kv", path)
    llamapy_command(
        "chat", folder / "q8_0.bin", "--session", path, "--max-tokens", 3, input=b"Hi", check=True
    )
    assert model.load_session(path).messages[:-1] == [
        *expected["messages"],
        {"role": "user", "content": "Hi"},
    ]
