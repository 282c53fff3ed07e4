"""Which files a hub id fetches. A server on loopback stands in for the hub, under the real client."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file
from support import edit_gguf, edit_json

import llamapy
from llamapy import Error
from llamapy.cli import main
from llamapy.formats.hub.checks import check_folder
from llamapy.formats.hub.ids import HubId, type_of
from llamapy.formats.hub.needs import Needs
from llamapy.formats.locate import open_tokenizer


class Hub:
    """It has one repository, owner/name, with a folder for each branch."""

    def __init__(self, folder):
        self.folder, self.cache, self.main, self.is_up = (
            folder,
            folder / "cache",
            folder / "remote/main",
            True,
        )
        self.main.mkdir(parents=True)

    def commit(self, branch):
        files = sorted(path for path in branch.rglob("*") if path.is_file())
        return hashlib.sha1(repr([(str(x), x.read_bytes()) for x in files]).encode()).hexdigest()

    def cached(self):
        return {path.name for path in self.cache.glob("*/snapshots/**/*") if path.is_file()}

    def answer(self, path):
        """Status, headers and body."""
        if not self.is_up:
            return 503, {}, b""
        if not (parts := path.partition("/owner/name"))[1]:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, *name = parts[2].split("/")[1:] or ["revision", "main"]
        branches = [x for x in self.main.parent.iterdir() if revision in (x.name, self.commit(x))]
        if not branches:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {
            x.relative_to(branches[0]).as_posix(): x.read_bytes()
            for x in branches[0].rglob("*")
            if x.is_file()
        }
        commit, oids = (
            self.commit(branches[0]),
            {key: hashlib.sha1(x).hexdigest() for key, x in files.items()},
        )
        if kind == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{oids["/".join(name)]}"'}, files["/".join(name)]
        listed = [
            {"type": "file", "path": x, "rfilename": x, "size": len(y), "oid": oids[x]}
            for x, y in files.items()
        ]
        body = listed if kind == "tree" else {"id": "owner/name", "sha": commit, "siblings": listed}
        return 200, {}, json.dumps(body).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response_only(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(hub.cache)}
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        ).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield hub
        server.shutdown()


def command(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out) if status == 0 else err


def test_what_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in "owner/name", "owner/Llama-3.2-1B", "a/b/c/file.gguf@v1", "a/b:Q4_K_M@refs/pr/1":
        assert str(HubId.of(name)) == name
    assert HubId.of("hf.co/a/b@v1:q8_0") == HubId("a/b", None, "q8_0", "v1")
    paths = ["name", "models/name", "out/model.bin", "./a/b", "/a/b", "../a", "~/a", "a/b/../c", "a/b@../c"]
    assert not any(map(HubId.of, paths))


def test_the_type_in_a_file_s_name():
    names = {
        "Qwen3-0.6B-Q4_K_M": "Q4_K_M",
        "llama-2-7b.q8_0": "Q8_0",
        "m-UD-IQ2_XXS": "UD-IQ2_XXS",
        "m_f16": "F16",
    }
    names |= {"BF16/m-BF16-00001-of-00002": "BF16", "Q6_K/m": "Q6_K", "qwq32b": "", "m-mxfp4": "MXFP4"}
    assert {name: type_of(name + ".gguf") for name in names} == names


def test_one_copy_of_the_weights_is_fetched(hub, tiny):
    shutil.copytree(tiny, hub.main, dirs_exist_ok=True)
    torch.save(load_file(tiny / "model.safetensors"), hub.main / "pytorch_model.bin")
    open_tokenizer("owner/name")
    assert "model.safetensors" not in hub.cached()
    llamapy.load("owner/name")
    assert "pytorch_model.bin" not in hub.cached()
    (hub.main / "model.safetensors").unlink()
    assert llamapy.load("owner/name").config.dim == 72


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gemma2"}, "model_type 'gemma2'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("tokenizer.json", {"model": None}, "tokenizer"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub, tiny, file, change, cause):
    shutil.copytree(tiny, hub.main, dirs_exist_ok=True)
    edit_json(hub.main / file, **change)
    with pytest.raises(Error, match=f"owner/name: .*{cause}"):
        llamapy.load("owner/name")
    assert "model.safetensors" not in hub.cached()


@pytest.mark.parametrize("change", [{"general.architecture": "mamba"}, {"tokenizer.ggml.model": "mamba"}])
def test_so_is_a_gguf_file(hub, tiny_gguf, change):
    edit_gguf(tiny_gguf, hub.main / "m.gguf", change)
    (hub.main / "mmproj-f16.gguf").touch()
    with pytest.raises(Error, match=r"owner/name: .*'mamba'"):
        llamapy.load("owner/name")
    assert not hub.cached()


@pytest.mark.parametrize("kind", ["tiny", "tiny_gguf"])
def test_and_what_does_not_fit_in_memory(hub, request, monkeypatch, capsys, tmp_path, kind):
    source = request.getfixturevalue(kind)
    shutil.copytree(source, hub.main, dirs_exist_ok=True) if kind == "tiny" else shutil.copy(source, hub.main)
    for module in "loading.plan", "cli.pull":
        monkeypatch.setattr(f"llamapy.{module}.usable_memory", lambda: 300_000)
    with pytest.raises(Error, match=r"weights would take .* of memory; give --quantize q8_0"):
        llamapy.load("owner/name")
    assert "of memory" in command(capsys, "pull", "owner/name")
    assert not any(name.endswith((".safetensors", ".gguf")) for name in hub.cached())
    assert llamapy.load("owner/name", quantize="q8_0").config.dim == 72
    shutil.rmtree(hub.cache)
    assert llamapy.export("owner/name", tmp_path / "out.bin").files  # which holds little in memory


def test_fp8_counts_twice(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "m")
    check_folder(folder, 100_000, Needs(memory=200_000))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(Error, match="of memory"):
        check_folder(folder, 100_000, Needs(memory=200_000))


def test_shards(hub, tiny_gguf):
    (hub.main / "f32").mkdir()
    edit_gguf(tiny_gguf, hub.main / "f32/m.gguf", split_max_tensors=11)
    assert llamapy.load("owner/name").config.dim == 72
    shutil.rmtree(hub.cache)
    shutil.copy(tiny_gguf, hub.main / "other.gguf")
    assert llamapy.load("owner/name/f32/m-00002-of-00002.gguf").config.dim == 72
    assert "other.gguf" not in hub.cached()
    with pytest.raises(Error, match=r"no single Q4_K_M file.*:F32, /other\.gguf"):
        llamapy.load("owner/name")
    with pytest.raises(Error, match="has no such file"):
        llamapy.load("owner/name/absent.gguf")


def test_types_and_revisions_online_and_offline(hub, tiny_gguf, capsys):
    def add(branch, kind, context):
        (hub.main.parent / branch).mkdir(exist_ok=True)
        edit_gguf(tiny_gguf, hub.main.parent / branch / f"m-{kind}.gguf", {"llama.context_length": context})

    def contexts():
        return [llamapy.load(f"owner/name{more}").context for more in (":q8_0", "", ":Q4_K_M", "@old")]

    add("main", "Q4_K_M", 100), add("main", "Q8_0", 200), add("main", "Q2_K", 300), add("old", "Q4_K_M", 400)
    assert command(capsys, "list") == []
    assert command(capsys, "pull", "owner/name:Q8_0")["path"].endswith("m-Q8_0.gguf")
    (hub.main / "README.md").touch()  # a new commit, whose snapshot lacks what was pulled
    assert llamapy.load("owner/name").context == 100
    assert llamapy.load("owner/name@old").context == 400
    hub.is_up = False
    assert contexts() == [200, 100, 100, 400]
    listed = command(capsys, "list")
    assert {x["name"]: (x["format"], llamapy.load(x["name"]).context) for x in listed} == {
        "owner/name:Q4_K_M": ("GGUF Q4_K_M", 100),
        "owner/name:Q8_0": ("GGUF Q8_0", 200),
        "owner/name:Q4_K_M@old": ("GGUF Q4_K_M", 400),
    }
    assert "the hub does not answer" in command(capsys, "pull", "owner/name:Q2_K")
    hub.is_up = True
    assert contexts() == [200, 100, 100, 400] and len(command(capsys, "list")) == 3
    for name, cause in (":Q5_0", ":Q2_K, :Q4_K_M, :Q8_0"), ("@new", "no such revision"):
        assert cause in command(capsys, "pull", "owner/name" + name)
    assert "neither a path here nor a model" in command(capsys, "pull", "owner/other")


def test_a_folder_offline_and_in_the_list(hub, tiny, capsys, monkeypatch):
    shutil.copytree(tiny, hub.main, dirs_exist_ok=True)
    open_tokenizer("owner/name")
    assert command(capsys, "list") == []  # without its weights
    assert "no GGUF file" in command(capsys, "pull", "owner/name:Q4_K_M")
    size = command(capsys, "pull", "owner/name")["bytes"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (listed,) = command(capsys, "list")
    assert (listed["name"], listed["bytes"], listed["format"]) == ("owner/name", size, "safetensors float32")
    assert llamapy.load("owner/name").tokenizer.data == open_tokenizer("owner/name").data


def test_a_llama2c_file_brings_its_tokenizer(hub, tiny_llama2c, capsys):
    shutil.copytree(tiny_llama2c.parent, hub.main / "stories")
    for hub.is_up in True, False:
        assert llamapy.load("owner/name/stories/model.bin").tokenizer.vocab_size == 264
    assert [x["name"] for x in command(capsys, "list")] == ["owner/name/stories/model.bin"]


def test_a_hub_id_as_the_tokenizer_fetches_no_weights(hub, tmp_path, tiny_chat):
    shutil.copytree(tiny_chat, hub.main, dirs_exist_ok=True)
    (hub.main / "vocab.json").write_text("{}")
    bare = shutil.copytree(tiny_chat, tmp_path / "m", ignore=shutil.ignore_patterns("tok*", "chat*"))
    assert llamapy.load(bare, "owner/name").metadata == llamapy.load(tiny_chat).metadata
    assert not hub.cached() & {"model.safetensors", "vocab.json"}


def test_an_adapter_fetches_the_model_that_it_names(hub, tiny, capsys):
    shutil.copytree(tiny, hub.main.with_name("base"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(hub.main / "step-1")
    expected = llamapy.load(hub.main / "step-1").fingerprint
    edit_json(hub.main / "step-1/adapter_config.json", base_model_name_or_path="owner/name", revision="base")
    shutil.copytree(hub.main / "step-1", hub.main, dirs_exist_ok=True)
    edit_json(hub.main / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    (hub.main / "model.safetensors").write_bytes(b"a merged copy")
    assert llamapy.load(tiny, lora="owner/name").fingerprint == expected
    assert "model.safetensors" not in hub.cached()
    (hub.main / "model.safetensors").unlink()
    assert command(capsys, "pull", "owner/name")["bytes"] > (tiny / "model.safetensors").stat().st_size
    assert llamapy.load("owner/name/step-1/adapter_model.safetensors").fingerprint == expected
    hub.is_up = False
    assert llamapy.load("owner/name").fingerprint == expected
