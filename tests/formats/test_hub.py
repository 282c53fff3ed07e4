"""Which files a hub id fetches. A folder stands in for the hub."""

import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from support import edit_gguf, edit_json

import llamapy
from llamapy import Error
from llamapy.formats.locate import is_hub_id, open_tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    remote.mkdir()

    def names(repository):
        assert repository == "owner/name"
        return [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]

    def download(repository, allow_patterns, tqdm_class):
        for name in filter_repo_objects(names(repository), allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(remote / name, cache / name)
        return cache

    def read_bytes(_, path, start, end):
        return (remote / path.removeprefix("owner/name/")).read_bytes()[start:end]

    monkeypatch.setattr("llamapy.formats.hub.HfFileSystem.read_bytes", read_bytes)
    monkeypatch.setattr("llamapy.formats.hub.list_repo_files", names)
    monkeypatch.setattr("llamapy.formats.hub.snapshot_download", download)
    return remote, cache


def test_what_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert all(map(is_hub_id, ["owner/name", "owner/Llama-3.2-1B", "owner/name/file.gguf"]))
    assert not any(map(is_hub_id, ["name", "models/name", "out/model.bin", "./a/b", "/a/b", "../a", "~/a"]))


def test_one_copy_of_the_weights_is_fetched(hub, tiny):
    remote, cache = hub
    shutil.copytree(tiny, remote, dirs_exist_ok=True)
    torch.save(load_file(tiny / "model.safetensors"), remote / "pytorch_model.bin")
    open_tokenizer("owner/name")
    assert not (cache / "model.safetensors").exists()
    llamapy.load("owner/name")
    assert not (cache / "pytorch_model.bin").exists()
    for folder in hub:
        (folder / "model.safetensors").unlink()
    assert llamapy.load("owner/name").config.dim == 72


@pytest.mark.parametrize(("key", "value"), [("model_type", "gemma2"), ("hidden_act", "relu")])
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub, tiny, key, value):
    remote, cache = hub
    shutil.copytree(tiny, remote, dirs_exist_ok=True)
    edit_json(remote / "config.json", **{key: value})
    with pytest.raises(Error, match=f"owner/name: {key} '{value}'"):
        llamapy.load("owner/name")
    assert not (cache / "model.safetensors").exists()


def test_so_is_a_gguf_file_of_another_architecture(hub, tiny_gguf):
    remote, cache = hub
    edit_gguf(tiny_gguf, remote / "m.gguf", {"general.architecture": "mamba"})
    (remote / "mmproj-f16.gguf").touch()
    with pytest.raises(Error, match="owner/name: the architecture 'mamba'"):
        llamapy.load("owner/name")
    assert not (cache / "m.gguf").exists()


def test_gguf_files(hub, tiny_gguf):
    remote, cache = hub
    (remote / "f32").mkdir()
    edit_gguf(tiny_gguf, remote / "f32/m.gguf", split_max_tensors=11)
    assert llamapy.load("owner/name").config.dim == 72
    shutil.rmtree(cache)
    shutil.copy(tiny_gguf, remote / "other.gguf")
    assert llamapy.load("owner/name/f32/m-00002-of-00002.gguf").config.dim == 72
    assert not (cache / "other.gguf").exists()
    with pytest.raises(Error, match=r"owner/name: there are several.*other\.gguf"):
        llamapy.load("owner/name")
    with pytest.raises(Error, match="has no such file"):
        llamapy.load("owner/name/absent.gguf")


def test_a_llama2c_file_brings_its_tokenizer(hub, tiny_llama2c):
    shutil.copytree(tiny_llama2c.parent, hub[0] / "stories")
    assert llamapy.load("owner/name/stories/model.bin").tokenizer.vocab_size == 264
