"""Recording, pruning, buffer planning, and `llamapy graph`."""

import json
import random
import re

import numpy as np
import pytest
from support import build_hf_model

from llamapy import Error
from llamapy.backends.cpu.backend import Cpu, CpuBackend
from llamapy.backends.executor import Executor, Stepper
from llamapy.backends.splitting import Placement
from llamapy.cli import main
from llamapy.convert.dtypes import matrix_of
from llamapy.graph import Graph
from llamapy.graph.nodes import Input, Matmul, PerStep, Tensor
from llamapy.kv_cache.cache import lone_batch
from llamapy.planner import plan_buffers
from llamapy.quant.formats import F32, Q8_0
from llamapy.quant.tiles import Matrix


def test_shapes_are_checked_when_recording():
    graph = Graph()
    with pytest.raises(Error, match="matmul of width 8"):
        graph.matmul(Tensor(8), Matrix(F32, (4, 9), np.empty(0)))
    with pytest.raises(Error, match="shapes do not fit"):
        graph.add(Tensor(8), Tensor(8, wanted_only=True))
    assert not graph.nodes


@pytest.mark.parametrize("seed", range(30))
def test_no_tensor_is_overwritten_before_its_last_use(seed):
    rng, nodes = random.Random(seed), []
    for _ in range(60):
        inputs = [node.output for node in rng.sample(nodes[-8:], min(len(nodes), rng.randrange(4)))]
        nodes.append(Matmul(Tensor(max(rng.randint(-20, 200), 0)), *[*inputs, None, None, None][:3]))
    plan = plan_buffers(nodes)
    memory = [None] * plan.size
    for node in nodes:
        assert len(plan.places[node.output]) >= node.output.width
        for index in plan.places[node.output]:
            memory[index] = node.output
        assert all(memory[index] is x for x in node.tensors for index in plan.places[x])


def test_a_chain_needs_two_buffers_however_long():
    graph, x = Graph(), Tensor(64)
    graph.nodes.append(Input(x, None))
    for _ in range(100):
        x = graph.add(x, x)
    assert plan_buffers(graph.nodes).size == 128


def test_an_input_is_checked_and_read_afresh_at_each_run():
    g, values = Graph(), np.ones((4, 2), np.float32)
    for bad in values.T, values[0], values[:0], values.astype(np.float64):
        with pytest.raises(Error, match="contiguous"):
            g.input(bad)
    x = g.input(values)
    backend = CpuBackend.for_inputs(g, g.add(x, x))
    values[3, 1] = 5
    np.testing.assert_array_equal(backend.run(), 2 * values)
    with pytest.raises(Error, match="an input has 3 rows"):
        CpuBackend.for_inputs(g, g.add(x, g.input(values[:3])))


@pytest.mark.parametrize("seed", range(40))
def test_pruning_and_fusing_change_no_bit_of_a_random_graph(seed):
    rng, numbers, g = random.Random(seed), np.random.default_rng(seed), Graph()
    batch, cache = lone_batch([0] * 9)
    tensors = [g.input(numbers.standard_normal((9, 40), np.float32))]
    rotations = g.rotations(np.ones(4, np.float32), 1, PerStep.positions)
    operations = [
        g.add,
        g.swiglu,
        lambda a, _: g.rope(a, rotations),
        lambda a, _: g.rmsnorm(a, np.ones(40), 1e-5),
        lambda a, b: g.add(b, g.matmul(a, matrix_of(numbers.normal(0, 0.1, (40, 40)), Q8_0))),
        lambda a, _: g.matmul(a, matrix_of(numbers.normal(0, 0.1, (40, 40))), np.ones(40)),
    ]
    for _ in range(rng.randrange(12)):
        tensors.append(rng.choice(operations)(*rng.choices(tensors[-3:], k=2)))
    result = g.keep_wanted(tensors[-1], PerStep.wanted)

    stepper = Stepper(g.nodes, batch, cache, Cpu(1))
    for index in range(len(g.nodes)):
        stepper.run(index)
    wanted = sorted(rng.sample(range(9), 3))
    batch.chunks = [batch.chunks[0]._replace(wanted=wanted)]
    executor = Executor(g.nodes, batch, cache, Placement(Cpu(2)))
    np.testing.assert_array_equal(executor.run(), stepper.read(result)[wanted])


def listing(capsys, *arguments):
    assert main(["graph", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--fused"]])
def test_the_listed_places_hold_every_tensor_until_it_is_read(tiny, capsys, options):
    facts = json.loads(listing(capsys, tiny, "--json", "--quantize", "q8_0", *options))
    memory, places = np.full(facts["arena_floats"], "", object), {}
    for node in facts["nodes"]:
        place = places[node["name"]] = slice(*node["floats"])
        assert set(node["overwrites"]) == set(memory[place]) - {""}
        memory[place] = node["name"]
        assert all(set(memory[places[name]]) == {name} for name in node["inputs"])
    assert len(places) == len(facts["nodes"])
    assert facts["arena_floats"] < facts["unshared_floats"]


def test_the_table(tiny, capsys):
    recorded = listing(capsys, tiny, "--quantize", "q4_0")
    assert (
        len(re.findall(r"wk +matmul +attention_norm +q4_0 24x72 +\(tokens, 24\) +\d+\.\.\d+", recorded)) == 2
    )
    assert "layer 1, left out" in listing(capsys, tiny, "--layers", 1)
    last_layer = listing(capsys, tiny, "--fused").split("layer 1\n")[1]
    assert re.findall(r" matmul .* \((\w+), ", last_layer) == ["tokens"] * 3 + ["wanted"] * 5
    assert main(["graph", str(tiny), "--layers", "0"]) == 1


@pytest.mark.parametrize("options", [[], ["--fused"]])
def test_a_deep_model_stays_within_mermaids_limits(tmp_path, capsys, options):
    folder = build_hf_model(tmp_path, family="Qwen3", head_dim=16, num_hidden_layers=40)
    diagram = listing(capsys, folder, "--format", "mermaid", "--quantize", "q8_0", *options)
    edges, boxes = re.findall(r"(\w+) --> (\w+)", diagram), re.findall(r'^ +(\w+)\[+"', diagram, re.M)
    assert {box for edge in edges for box in edge} == set(boxes)
    assert len(edges) < 500 and len(diagram) < 50_000
    assert "layers 8 to 39, left out" in diagram
