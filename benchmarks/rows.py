"""What is measured: each row's work, model and entrants."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

from . import commands, engines, serving
from .engines import LlamaCpp, Llamapy, Open, OpenVino
from .files import LLAMA2C_SHAPES, RANDOM, TRAINED, Files
from .texts import NEW_TOKENS, TASKS, chat_rate
from .turns import Entrant, Row

PARTS = (
    "peers",
    "families",
    "types",
    "avx2",
    "steps",
    "speculation",
    "serving",
    "llama2c",
    "costs",
    "contention",
)
QUANTIZED = "Q8_0", "Q4_0", "Q4_K_M"
LIMIT, QUANTIZED_CACHE = "memory limit", "q8_0 cache"
AVX2 = ("NUMBA_CPU_NAME", "haswell"), ("NUMBA_CPU_FEATURES", "+avx2,+fma,+f16c")
SHORT_WORKS: dict[str, tuple[Any, ...]] = {
    "Prefill": (engines.prefill, 256),
    "Decode": (engines.decode, 1, 8, 32),
}


def entering(
    opens: list[tuple[str, Open]], trial: Callable[..., Iterator[float]], *arguments: int
) -> list[Entrant]:
    return [Entrant(name, partial(trial, one, *arguments)) for name, one in opens]


class Rows:
    def __init__(self, options: Namespace) -> None:
        self._options, self._threads, self._files = options, options.threads, Files(options.models)

    def __iter__(self) -> Iterator[Row]:
        """Only the chosen parts' models are made."""
        return chain.from_iterable(getattr(self, f"_{part}")() for part in self._options.part or PARTS)

    def _peers(self) -> Iterator[Row]:
        for size, kind in product(("135M", "360M", "1.7B"), QUANTIZED):
            yield from self._gguf(size, kind)
        for kind in "BF16", "F32":
            yield from self._gguf("135M", kind)

    def _families(self) -> Iterator[Row]:
        for size, kind in product((*TRAINED, *RANDOM), ("Q8_0", "Q4_K_M")):
            yield from self._gguf(size, kind, "families")

    def _types(self) -> Iterator[Row]:
        for kind in "IQ4_XS", "Q3_K_M", "Q2_K", "IQ3_XXS":
            path, model = self._files.weighted("1.7B", kind), f"1.7B {kind}"
            ours, _, with_flash_attention = opens = self._engines(path)
            prefill, (decode, *others) = (
                entering(opens, engines.prefill, 128),
                entering(opens, engines.decode, 1, 8, 24),
            )
            yield Row("types", "Prefill, 128 tokens", model, prefill + self._ik(path, 128, 0))
            yield Row("types", "Decode", model, [decode, self._limit(path), *others, *self._ik(path, 0, 24)])
            entrants = entering([ours, with_flash_attention], engines.peak_megabytes)
            yield Row("type-costs", "Peak memory, MB", model, entrants)

    def _engines(self, path: Path, openvino: bool = False) -> list[tuple[str, Open]]:
        return [
            ("llamapy", partial(Llamapy, path, self._threads)),
            *(("llama.cpp", partial(LlamaCpp, path, self._threads, flash)) for flash in (False, True)),
            *([("OpenVINO", partial(OpenVino, path, self._threads))] if openvino else []),
        ]

    def _limit(self, path: Path) -> Entrant:
        return Entrant(LIMIT, partial(engines.memory_limit, path, self._threads))

    def _ik(self, path: Path, prompt: int, new: int, avx2: bool = False) -> list[Entrant]:
        program = self._options.ik_llama_bench_avx2 if avx2 else self._options.ik_llama_bench
        command = [program, "-m", path, "-t", self._threads, "-rtr"]
        return [
            Entrant("ik_llama.cpp", partial(commands.llama_bench, [*command, repack], prompt, new))
            for repack in ((0, 1) if program else ())
        ]

    def _beside_ik(self, name: str, path: Path) -> list[list[object]]:
        """Another of its programs, if it has been built, without and with repacking."""
        program = self._options.ik_llama_bench and self._options.ik_llama_bench.with_name(name)
        command = [program, "-m", path, "-t", self._threads]
        return [command, [*command, "-rtr"]] if program and program.exists() else []

    def _gguf(self, size: str, kind: str, table: str = "peers") -> Iterator[Row]:
        path, model = self._files.gguf(size, kind), f"{size} {kind}"
        steps = 64 if size in ("135M", "360M") else 24
        # OpenVINO's default reader opens neither the other families nor the Q5_0 in a small model's Q4_K_M.
        readable = table == "peers" and kind in QUANTIZED and (kind != "Q4_K_M" or size == "1.7B")
        entrants = partial(entering, self._engines(path, openvino=readable))
        yield Row(
            table, "Prefill, 512 tokens", model, entrants(engines.prefill, 512) + self._ik(path, 512, 0)
        )
        ours, *others = entrants(engines.decode, 1, 8, steps)
        yield Row(table, "Decode", model, [ours, self._limit(path), *others, *self._ik(path, 0, steps)])
        small = size == "135M" and kind == "Q8_0"
        if small:
            quantized: list[tuple[str, Open]] = [
                (QUANTIZED_CACHE, partial(Llamapy, path, self._threads, "q8_0"))
            ]
            for work, trial, arguments, new in (
                ("Prefill, 4,096 tokens", engines.prefill, [4096], 0),
                ("Decode after 4,096", engines.decode, [1, 4096, 32], 32),
            ):
                all_of_them = entrants(trial, *arguments) + entering(quantized, trial, *arguments)
                yield Row("long", work, model, all_of_them + self._ik(path, 4096, new), 3)
        if small or size in ("Granite MoE", *RANDOM):
            load = 16, 64 if small else 16, 24 if small else 8
            # ik's program gives every sequence the same token, which would flatter it on experts.
            theirs = [
                Entrant("ik_llama.cpp", partial(commands.llama_batched_bench, command, *load))
                for command in (self._beside_ik("llama-batched-bench", path) if small else [])
            ]
            yield Row(table, "Decode, 16 sequences", model, entrants(engines.decode, *load) + theirs)

    def _avx2(self) -> Iterator[Row]:
        if not self._options.llama_cpp_avx2:
            return
        environment = *AVX2, ("LLAMA_CPP_LIB_PATH", str(self._options.llama_cpp_avx2))
        for size, kind in product(("135M", "1.7B"), ("Q8_0", "Q4_K_M")):
            path = self._files.gguf(size, kind)
            opens = self._engines(path)
            entrants = [x._replace(environment=environment) for x in entering(opens, engines.prefill, 256)]
            entrants += self._ik(path, 256, 0, avx2=True)
            yield Row("avx2", "Prefill, 256 tokens", f"{size} {kind}", entrants)

    def _steps(self) -> Iterator[Row]:
        for kind in "Q8_0", "Q4_K_M":
            step = partial(partial, engines.step_milliseconds, self._files.gguf("1.7B", kind), self._threads)
            entrants = [Entrant(str(n), step(n), process="llamapy") for n in (1, 2, 3, 4, 6, 8, 16)]
            yield Row("steps", "Milliseconds", f"1.7B {kind}", entrants, 15)

    def _speculation(self) -> Iterator[Row]:
        small = self._files.gguf("135M", "Q8_0")
        for work, size, kind, draft, tasks, temperature in [
            ("Open chat at 0.7", "1.7B", "Q8_0", None, "chat", 0.7),
            ("Open chat at 0.7", "1.7B", "Q4_K_M", None, "chat", 0.7),
            ("Open chat at 0.7", "360M", "Q8_0", None, "chat", 0.7),
            ("Open chat at 0.7, 135M drafting", "1.7B", "Q8_0", small, "chat", 0.7),
            ("Open chat at 0.7, 135M drafting", "1.7B", "Q4_K_M", small, "chat", 0.7),
            ("Editing and extraction, greedy", "1.7B", "Q8_0", None, "editing", 0),
        ]:
            path = self._files.gguf(size, kind)
            rate = partial(chat_rate, path, self._threads, draft, tasks)
            entrants = [
                Entrant("llamapy", partial(rate, True, temperature)),
                Entrant("speculation off", partial(rate, False, temperature)),
            ]
            if draft:
                entrants += self._drafting(path, draft, TASKS[tasks], temperature)
            else:
                entrants += entering(self._engines(path)[1:], engines.decode, 1, 8, 24) + self._ik(
                    path, 0, 24
                )
            yield Row("speculation", work, f"{size} {kind}", entrants, len(TASKS[tasks]))

    def _drafting(self, path: Path, draft: Path, questions: list[str], temperature: float) -> list[Entrant]:
        """Drafts of up to three and seven tokens, which end where the draft model is less sure than 0.4."""
        shared = ["-md", draft, "-td", self._threads, "-n", NEW_TOKENS, "-c", 1024, "--temp", temperature]
        shared += ["--top-p", 0.9, "--top-k", 0, "--min-p", 0]
        entered: list[tuple[str, list[object]]] = []
        for most in 3, 7:
            if program := self._options.llama_speculative:
                drafting = (
                    "--spec-type",
                    "draft-simple",
                    "--spec-draft-n-max",
                    most,
                    "--spec-draft-p-min",
                    0.4,
                )
                entered.append(("llama.cpp", [program, "-m", path, "-t", self._threads, *drafting]))
            for command in self._beside_ik("llama-cli", path):
                entered.append(("ik_llama.cpp", [*command, "--spec-type", f"draft:n_max={most},p_min=0.4"]))
        return [
            Entrant(name, partial(commands.drafted_rate, one + shared, questions)) for name, one in entered
        ]

    def _serving(self) -> Iterator[Row]:
        path, threads = self._files.gguf("135M", "Q8_0"), self._threads
        servers = [("llamapy", [*commands.LLAMAPY, "serve", path, "--threads", threads, "--no-speculate"])]
        if program := self._options.llama_server:
            theirs = [program, "-m", path, "-t", threads, "-np", 16, "-c", 16 * 1280, "-cram", 0]
            servers += [("llama-server", [*theirs, "-fa", flash]) for flash in ("on", "off")]
        for work, load in {
            "One stream": serving.Load(1, 64, 128),
            "16 streams": serving.Load(16, 64, 128),
            "16 streams, prompts of 1,024": serving.Load(16, 1024, 128),
        }.items():
            ours, *others = (Entrant(name, partial(serving.served_rate, one, load)) for name, one in servers)
            direct = Entrant("Python API", partial(serving.python_rate, path, threads, load))
            yield Row("serving", work, "135M Q8_0", [ours, direct, *others])
            # "Best" is the most, so for a wait only one of their settings enters.
            wait = partial(partial, serving.milliseconds_to_first_token)
            yield Row(
                "waiting", work, "135M Q8_0", [Entrant(name, wait(one, load)) for name, one in servers[:2]]
            )

    def _llama2c(self) -> Iterator[Row]:
        builds = {"llama2.c -O3": self._options.llama2c, "llama2.c -Ofast": self._options.llama2c_fast}
        if not any(builds.values()):
            return
        # Random weights give every token about the same chance, which would time llama2.c's sort.
        models = {
            f"{shape} shape": (*self._files.llama2c(shape), ["-t", 0, "-n", 128]) for shape in LLAMA2C_SHAPES
        }
        if stories := self._options.stories260k:
            models = {
                "stories260K": (stories, stories.with_name("tok512.bin"), ["-s", 1, "-n", 256])
            } | models
        for model, (path, tokenizer, flags) in models.items():
            arguments = [path, "-z", tokenizer, *flags]
            ours = [*commands.LLAMAPY, *arguments, "--no-speculate"]
            ours += [] if path == stories else ["--threads", self._threads]
            theirs = [
                Entrant(
                    name,
                    partial(commands.reported_rate, [program, *arguments]),
                    (("OMP_NUM_THREADS", str(self._threads)),),
                )
                for name, program in builds.items()
                if program
            ]
            for work, extra in ("f32", []), ("`--quantize q8_0`", ["--quantize", "q8_0"]):
                if not (extra and path == stories):
                    yield Row(
                        "llama2.c",
                        work,
                        model,
                        [Entrant("llamapy", partial(commands.reported_rate, ours + extra)), *theirs],
                    )

    def _costs(self) -> Iterator[Row]:
        flags = [
            "-i",
            "Once upon a time",
            "--no-echo",
            "-t",
            0,
            "--max-tokens",
            1,
            "--threads",
            self._threads,
        ]
        programs = {
            "llamapy": [*commands.LLAMAPY, self._files.bin("135M"), *flags],
            "llama.cpp": [
                sys.executable,
                "-c",
                commands.LLAMA_CPP_FIRST_TOKEN,
                self._files.gguf("135M", "Q8_0"),
                self._threads,
            ],
        }
        entrants = [
            Entrant(name, partial(commands.milliseconds_to_output, one)) for name, one in programs.items()
        ]
        yield Row("costs", "Process start to first token, ms", "135M Q8_0", entrants)
        for size in "135M", "1.7B":
            command = [*commands.LLAMAPY, self._files.gguf(size, "Q4_K_M"), *flags]
            first = Entrant("llamapy", partial(commands.milliseconds_to_first_output, command))
            yield Row("costs", "The same in a first run, ms", f"{size} Q4_K_M", [first], 3)
        for size, kind in product(("135M", "1.7B"), ("Q8_0", "Q4_K_M")):
            ours, _, with_flash_attention = self._engines(self._files.gguf(size, kind))
            entrants = entering([ours, with_flash_attention], engines.peak_megabytes)
            yield Row("costs", "Peak memory, MB", f"{size} {kind}", entrants)

    def _contention(self) -> Iterator[Row]:
        path = self._files.gguf("135M", "Q8_0")
        for work, (trial, *arguments) in SHORT_WORKS.items():
            usual, crowded = (
                partial(trial, partial(Llamapy, path, n * self._threads), *arguments) for n in (1, 4)
            )
            for hardship, hard in {
                "four threads to a core": crowded,
                "beside a busy process": partial(commands.beside_a_busy_process, usual),
            }.items():
                yield Row(
                    "contention",
                    f"{work}, {hardship}",
                    "135M Q8_0",
                    [Entrant("llamapy", hard), Entrant("undisturbed", usual)],
                )
