"""Splitting a graph among devices. A second CPU, with memory of its own, plays the GPU."""

import json
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support import FAMILIES, build_hf_model, check_pages, mixed_steps, random_tokens

import llamapy
from llamapy.backends.cpu.backend import Cpu
from llamapy.backends.kv_memory import page_bytes
from llamapy.backends.splitting import Placement
from llamapy.cli import main
from llamapy.jobs.cluster import share_out
from llamapy.loading.devices import DeviceChoice
from llamapy.quant.formats import FORMATS
from llamapy.quant.tiles import Matrix

LAYERS = 3
OPERATIONS = ["embed", "rotations", "rmsnorm", "matmul", "rope", "attention", "add", "swiglu", "keep_wanted"]


@dataclass(eq=False)
class Other(Cpu):
    threads: int = 2
    name: str = "other"
    lacks: str = ""  # an operation, or a format
    free: int = 1 << 30
    overhead_bytes = 0

    @property
    def formats(self):
        return [format for name, format in FORMATS.items() if name != self.lacks]

    def free_bytes(self):
        return self.free

    def supports(self, node):
        formats = [x.format.name for x in node.weights if isinstance(x, Matrix)]
        return self.lacks not in (node.operation, *formats)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"family": "Qwen2", "tie_word_embeddings": True, "num_hidden_layers": LAYERS}
    return build_hf_model(tmp_path_factory.mktemp("three"), **settings)


@pytest.fixture
def offer(monkeypatch):
    """Makes a device the one that `device="cuda"` opens."""

    def offer(device):
        def open_device(name, layers):
            return DeviceChoice(name, device if name == "cuda" else None, layers)

        monkeypatch.setattr("llamapy.loading.plan.open_device", open_device)

    offer(Other())
    return offer


def splits_and_copies(model):
    splits = model.engine.runner.executor.splits
    copies = sum(node.operation == "receive" for split in splits for node in split.nodes)
    return [split.device.name for split in splits], copies


def test_the_cpu_alone_is_one_split_without_copies(folder):
    assert splits_and_copies(llamapy.load(folder)) == (["cpu"], 0)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("lacks", ["", "q8_0", *OPERATIONS])
def test_any_number_of_layers_gives_the_same_bits_whatever_the_device_lacks(folder, offer, lacks, quantize):
    expected = mixed_steps(llamapy.load(folder, quantize=quantize), 40)
    offer(Other(lacks=lacks))
    for layers in range(1, LAYERS + 1):
        with llamapy.load(folder, quantize=quantize, device="cuda", gpu_layers=layers) as model:
            np.testing.assert_array_equal(mixed_steps(model, 40), expected)
            check_pages(model)


@pytest.mark.parametrize(
    ("family", "lacks"), [("gemma4 e", "columns"), ("gemma4 moe", "experts"), ("gpt-oss", "sink_attention")]
)
def test_so_does_a_later_family(tmp_path, offer, family, lacks):
    plain = llamapy.load(folder := build_hf_model(tmp_path, **FAMILIES[family]))
    offer(Other(lacks=lacks))
    expected = mixed_steps(plain, 100)
    for layers in range(1, plain.config.n_layers + 1):
        with llamapy.load(folder, device="cuda", gpu_layers=layers) as model:
            np.testing.assert_array_equal(mixed_steps(model, 100), expected)
            check_pages(model)


@pytest.mark.parametrize(
    ("lacks", "layers", "splits", "copies"),
    [
        ("", 3, "other cpu", 1),  # the logits, for the sampler
        ("", 2, "cpu other cpu", 3),  # and before that x and the rotations
        ("", 1, "cpu other cpu", 4),  # and x's wanted rows, which the last layer adds to
        (
            "swiglu",
            3,
            "other cpu " * 4,
            3 * 3 + 1,
        ),  # in each layer, gate and up one way and their product back
        ("swiglu", 2, "cpu " + "other cpu " * 3, 2 + 2 * 3 + 1),
        ("attention", 3, "other cpu " * 4, 3 * 4 + 1),  # q, k and v, and the result back
        ("q8_0", 3, "cpu other cpu", 3),  # the tied table: x and the rotations, and the final norm back
    ],
)
def test_the_numbers_of_splits_and_copies(folder, offer, lacks, layers, splits, copies):
    offer(Other(lacks=lacks))
    model = llamapy.load(folder, quantize="q4_0", device="cuda", gpu_layers=layers)
    assert splits_and_copies(model) == (splits.split(), copies)


def test_a_cut_before_any_node_changes_no_bit(folder, offer, monkeypatch):
    plain = llamapy.load(folder, quantize="q8_0")
    expected = mixed_steps(plain, 40)
    for cut in range(1, len(plain.graph.nodes) + 1):  # pruning adds one

        def choose(self, nodes, cut=cut):
            return [self.host if index >= cut else self.gpu for index in range(len(nodes))]

        monkeypatch.setattr(Placement, "_choose", choose)
        with llamapy.load(folder, quantize="q8_0", device="cuda") as model:
            assert splits_and_copies(model)[0] == ["other", "cpu"]
            np.testing.assert_array_equal(mixed_steps(model, 40), expected)


@pytest.mark.parametrize("seed", range(20))
def test_nodes_strewn_over_three_devices_change_no_bit(folder, offer, monkeypatch, seed):
    expected, rng, third = (
        mixed_steps(llamapy.load(folder, quantize="q8_0"), 40),
        random.Random(seed),
        Other(),
    )
    monkeypatch.setattr(
        Placement, "_choose", lambda self, x: rng.choices([third, self.gpu, self.host], k=len(x))
    )
    with llamapy.load(folder, quantize="q8_0", device="cuda") as model:
        np.testing.assert_array_equal(mixed_steps(model, 40), expected)


@pytest.mark.parametrize(("lacks", "expected"), [("", [[0], [1, 2]]), ("attention", [[0, 1, 2]])])
def test_pages_live_where_their_layer_attends(folder, offer, lacks, expected):
    offer(Other(lacks=lacks))
    model = llamapy.load(folder, device="cuda", gpu_layers=2)
    model.logits([1, 2, 3])
    shares = model.engine.runner.executor.kv_memories[0]._shares
    assert [[layer.index for layer in share.layers] for share in shares] == expected
    assert [share._pages[0].nbytes for share in shares] == [page_bytes(share.layers) for share in shares]


def test_a_split_model_saves_and_loads_the_same_sessions_and_writes_the_same_text(folder, offer, tmp_path):
    prompt, whole = random_tokens(70), llamapy.load(folder, quantize="q8_0")
    whole.save_session(tmp_path / "whole", prompt)
    with llamapy.load(folder, quantize="q8_0", device="cuda", gpu_layers=2) as split:
        split.save_session(tmp_path / "split", prompt)
    assert (tmp_path / "split").read_bytes() == (tmp_path / "whole").read_bytes()
    with llamapy.load(folder, quantize="q8_0", device="cuda", gpu_layers=1, draft=folder) as split:
        split.load_session(tmp_path / "whole")
        done = split.generate(prompt, 40, seed=1, ignore_eos=True)
    assert done.cached_tokens == 69
    assert done.tokens == whole.generate(prompt, 40, seed=1, ignore_eos=True).tokens


def test_as_many_layers_as_fit(folder, offer, notices):
    found = []
    for free in range(3_000_000, 6_000_000, 100_000):
        offer(Other(free=free))
        try:
            model = llamapy.load(folder, device="cuda")
        except llamapy.Error as error:
            assert "holds 0 of 3 layers with 704 tokens of cache" in str(error)
            found.append(0)
            continue
        found.append(count := model.gpu_layers)
        assert model.context == 700
        assert model.engine.cache.groups[0].limit * page_bytes(model.engine.cache.layers[:count]) < free
        if count < LAYERS:
            assert f"holds {count} of 3 layers" in notices.messages[-1]
            with pytest.raises(llamapy.Error, match=f"try --gpu-layers {count},"):
                llamapy.load(folder, device="cuda", gpu_layers=count + 1)
    assert found == sorted(found) and set(found) == {0, 1, 2, 3}


def test_the_options(folder, offer, notices):
    assert llamapy.load(folder, device="cuda", gpu_layers=99).gpu_layers == LAYERS
    assert llamapy.load(folder, device="cuda").engine.cache.groups[0].limit == 32768 // 32
    assert llamapy.load(folder, device="cuda", cache_memory=200_000).context == 160
    ways = {}, {"device": "cuda"}, {"device": "cuda", "speculate": True}, {"device": "cuda", "draft": folder}
    assert [llamapy.load(folder, **way).speculate for way in ways] == [True, False, True, True]
    offer(Other(lacks="q4_0"))
    llamapy.load(folder, quantize="q4_0", device="cuda")
    assert "no kernels for q4_0" in notices.messages[-1]


def test_bad_options_are_refused_before_the_model_is_looked_for(tiny):
    for options, message in [
        ({"device": "gpu"}, "must be 'cpu', 'cuda' or 'numpy'"),
        ({"device": "cuda", "gpu_layers": -1}, "gpu_layers"),
        ({"device": "cuda", "gpu_layers": "all"}, "gpu_layers"),
        ({"gpu_layers": 2}, "add --device cuda"),
    ]:
        with pytest.raises(llamapy.Error, match=message):
            llamapy.load("absent.bin", **options)
    assert splits_and_copies(llamapy.load(tiny, device="cuda", gpu_layers=0)) == (["cpu"], 0)


@pytest.mark.parametrize("fused", [[], ["--fused"]])
def test_graph_and_info_show_the_splits(folder, offer, capsys, fused):
    def output(*arguments):
        assert main([*map(str, arguments), "--device", "cuda", "--gpu-layers", "2"]) == 0
        return capsys.readouterr().out

    text = output("graph", folder, *fused)
    assert re.findall(r"^split.*layer.*", text, re.M) == [
        "split 0 on cpu, layer 0",
        "split 1 on other, layer 1",
        "split 1 on other, layer 2",
    ]
    assert "3 splits, on cpu, other, cpu. A step copies 3 tensors between them." in text
    facts = json.loads(output("graph", folder, "--json", *fused))
    assert (facts["splits"], facts["copies"]) == (["cpu", "other", "cpu"], 3)
    split_of = {node["name"]: node["split"] for node in facts["nodes"]}
    for node in facts["nodes"]:
        assert all((split_of[x] < node["split"]) == (node["operation"] == "receive") for x in node["inputs"])
    diagram = output("graph", folder, "--format", "mermaid", *fused)
    assert "others" not in diagram and diagram.count(": receive") == 3
    assert "2 of 3 layers" in output("info", folder)


def test_ray_starts_a_worker_for_each_gpu():
    def shares(nodes, **loading):
        free = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
        listed = [{"Alive": True, "Resources": node} for node in nodes]
        ray = SimpleNamespace(nodes=lambda: listed, available_resources=lambda: free)
        return share_out(ray, {"device": "cuda", "gpu_layers": None, "threads": None} | loading)

    nodes = [{"CPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 1}]
    assert shares(nodes) == (5, 4, 1)
    assert shares(nodes, threads=8) == (3, 8, 1)
    assert shares(nodes, device="cpu") == shares(nodes, gpu_layers=0) == (4, 8, 0)
    with pytest.raises(llamapy.Error, match="free GPU"):
        shares(nodes[:1])
