"""Every rung against the `gguf` package's weights, and the scalar ones against their machine code."""

import json
import platform
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from llamapy.backends.cpu import ladder
from llamapy.backends.cpu.ladder import RUNGS, Ladder, random_problem
from llamapy.backends.cpu.target import current_target
from llamapy.cli import main
from llamapy.quant.reference import rounded_to_int8

ASSEMBLY = """
import sys
from llamapy.backends.cpu import build
from llamapy.backends.cpu.kernels.libraries import entry_points
module = build.compile_module(entry_points(f"ladder-{sys.argv[1]}"), scalar=sys.argv[1] == "scalar")
print(build.has_vectors(module), build.current_target().machine().emit_assembly(module))
"""
# x86 and Arm arithmetic on several lanes. Wide moves do not count: they only copy arguments.
PACKED = r"\bv?(p(add|mul|madd|dp)\w+|(add|mul)ps)\b|\b(add|ml[as]|[su]?mull?|[su]dot)\w*\s+v\d"


@pytest.fixture
def small(monkeypatch):
    for name, value in ("ROWS", 64), ("COLUMNS", 96), ("TURN_SECONDS", 0):
        monkeypatch.setattr(f"llamapy.cli.ladder.{name}", value)


@pytest.mark.parametrize("tokens", [1, 31])
def test_every_rung_gives_the_product(instruction_set, tokens):
    x, stored = random_problem(tokens, 96, 160)
    expected = rounded_to_int8(x) @ gguf.dequantize(stored, gguf.GGMLQuantizationType.Q4_0).T
    rungs = Ladder(x, stored, threads=3)
    for rung in RUNGS:
        np.testing.assert_allclose(rungs.run(rung)[0], expected, atol=1e-5, err_msg=rung.name)


@pytest.mark.parametrize("how", ["scalar", "simd"])
def test_the_scalar_rungs_have_no_vector_arithmetic(how, monkeypatch):
    """The SIMD rung shows that both checks can tell."""
    if platform.machine() not in ("x86_64", "AMD64", "aarch64", "arm64"):
        pytest.skip("this CPU's vector instructions are not listed")
    monkeypatch.setenv("NUMBA_OPT", "0")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", current_target().features)
    has_vectors, assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLY, how], text=True).split(
        " ", 1
    )
    assert (has_vectors == "True") == bool(re.search(PACKED, assembly)) == (how != "scalar")


def test_the_report(small, capsys):
    assert main(["ladder", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [rung["name"] for rung in report] == [rung.name for rung in RUNGS]
    for rung in report:
        assert rung["speedup"] == pytest.approx(rung["gops"] / report[0]["gops"])
        assert rung["gops_64_tokens"] > 0
    assert main(["ladder", "--threads", "2"]) == 0
    assert len(re.findall(r"\d\.\dx  █+\n", capsys.readouterr().out)) == 2 * len(RUNGS)


def test_a_wrong_rung_is_caught(small, capsys, monkeypatch):
    tile = ladder.tile
    monkeypatch.setattr(ladder, "tile", lambda format, rows: tile(format, rows[::-1].copy()))
    assert main(["ladder"]) == 1
    assert "'SIMD' does not give" in capsys.readouterr().err
