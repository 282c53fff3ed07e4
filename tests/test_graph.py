"""Recording, buffer planning and page bookkeeping."""

import random

import numpy as np
import pytest

from llamapy import Error
from llamapy.graph import Graph, Node, Tensor
from llamapy.planner import plan_buffers
from llamapy.quant import F32, Matrix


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
        nodes.append(Node("any", Tensor(rng.randint(1, 200)), tuple(inputs)))
    plan = plan_buffers(nodes)
    memory = [None] * plan.size
    for node in nodes:
        assert len(plan.places[node.output]) >= node.output.width
        for index in plan.places[node.output]:
            memory[index] = node.output
        assert all(memory[index] is x for x in node.inputs for index in plan.places[x])


def test_a_chain_needs_two_buffers_however_long():
    graph, x = Graph(), Tensor(64)
    graph.nodes.append(Node("input", x, ()))
    for _ in range(100):
        x = graph.add(x, x)
    assert plan_buffers(graph.nodes).size == 128
