"""`python -m benchmarks`: measure the rows, and write them into docs/performance.md."""

import json
import platform
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from llamapy.backends.cpu.machine import usable_cores
from llamapy.backends.cpu.target import current_target
from llamapy.errors import missing_extra
from llamapy.system.files import write_atomically

from . import engines, report
from .files import FOLDER
from .report import Result
from .rows import PARTS, Rows
from .turns import Arena, new_process

ROOT = Path(__file__).parents[1]


def existing(text: str) -> Path:
    path = Path(text).expanduser().resolve()
    if not path.exists():
        sys.exit(f"{text}: no such file")
    return path


def parse() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--part", action="append", choices=PARTS, help="default: all")
    add("--only", default="", metavar="REGEX", help="rows to measure, matched in `table: work: model`")
    add("--rounds", type=int, default=5, choices=range(1, 16), metavar="N", help="default: 5")
    add("--threads", type=int, default=usable_cores(), metavar="N")
    add("--models", type=Path, default=FOLDER, metavar="FOLDER", help="takes 37 GB")
    add("--ik-llama-bench", type=existing, metavar="FILE", help="ik_llama.cpp's llama-bench")
    add("--llama-server", type=existing, metavar="FILE", help="llama.cpp's server, built for this CPU")
    add("--llama-speculative", type=existing, metavar="FILE", help="llama.cpp's llama-speculative-simple")
    add("--llama2c", type=existing, metavar="FILE", help="llama2.c's run, built with -O3")
    add("--llama2c-fast", type=existing, metavar="FILE", help="the same with -Ofast -march=native -fopenmp")
    add("--stories260k", type=existing, metavar="FILE", help="stories260K.bin, with tok512.bin beside it")
    add("--llama-cpp-avx2", type=existing, metavar="FOLDER", help="llama_cpp/lib of a build for AVX2 alone")
    add("--ik-llama-bench-avx2", type=existing, metavar="FILE", help="the same for ik's llama-bench")
    return parser.parse_args()


def describe_machine(threads: int) -> str:
    if not find_spec("openvino_genai"):
        sys.exit(str(missing_extra("the benchmark", "bench", "OpenVINO")))
    target = current_target()
    with new_process() as process:
        build = process.submit(engines.llama_cpp_build).result()
    needed = {"avx512-vnni": "AVX512_VNNI", "avx-vnni": "AVX2", "avx2": "AVX2", "neon": "DOTPROD"}
    if (feature := needed.get(target.instruction_set)) and f"{feature} = 1" not in build:
        sys.exit(
            f"llama-cpp-python was built without {feature}, which would flatter llamapy; compile it here"
        )
    return (
        f"Measured on {target.cpu} ({target.instruction_set} kernels) with {threads} threads,"
        f" {platform.system()} and Python {platform.python_version()},\n"
        f"beside llama-cpp-python {version('llama-cpp-python')}"
        f" and OpenVINO GenAI {version('openvino-genai')}."
    )


def main() -> None:
    options = parse()
    machine, rows = describe_machine(options.threads), list(Rows(options))
    # Rows are kept, so that `--only` can finish a run that was cut short, or repeat a part of it.
    saved = options.models / "results.json"
    figures = json.loads(saved.read_text()).get(machine, {}) if options.only and saved.exists() else {}
    names = [f"{row.table}: {row.work}: {row.model}" for row in rows]
    with closing(Arena()) as arena:
        for name, row in zip(names, rows, strict=True):
            if re.search(options.only, name):
                figures[name] = arena.measure(row, options.rounds)
                write_atomically({saved: [json.dumps({machine: figures}).encode()]})
                heading, _, line = report.table([Result(*row[:3], figures[name])]).splitlines()
                print(f"{heading}\n{line}", flush=True)
    unfinished = {row.table for name, row in zip(names, rows, strict=True) if name not in figures}
    named = [(name, row) for name, row in zip(names, rows, strict=True) if row.table not in unfinished]
    results = [Result(*row[:3], figures[name]) for name, row in named]
    report.write_page(ROOT / "docs" / "performance.md", machine, results)
    print(
        f"tables written to docs/performance.md: {', '.join({x.table for x in results}) or 'none is whole'}"
    )


if __name__ == "__main__":
    main()
