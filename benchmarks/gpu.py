"""Time the CUDA back end beside `transformers`, on a model of Llama 2 7B's shape with random weights."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

from llamapy import Error
from llamapy.api import Model
from llamapy.cli.bench import gpu_meter
from llamapy.families.assembly import tensor_shapes
from llamapy.loading.devices import open_device
from llamapy.loading.plan import LoadPlan
from llamapy.model import Config
from llamapy.quant.formats import Q8_0

from . import engines
from .random_models import SHAPES, random_checkpoint
from .report import Result, table
from .rows import LIMIT
from .turns import Arena, Entrant, Row

ROUNDS, STEPS, SEQUENCES = 7, 32, 8
PAGES_MEMORY = "2GiB"  # enough for those, and it leaves `transformers` room


def shape(layers: int) -> Config:
    return replace(SHAPES["7B"], n_layers=layers)


@cache
def our_model(layers: int) -> Model:
    source = random_checkpoint(shape(layers), Q8_0)
    return Model(LoadPlan([source], open_device("cuda", layers), cache_memory=PAGES_MEMORY))


class Ours(engines.Llamapy):
    def __init__(self, layers: int) -> None:
        self._model = our_model(layers)


def memory_limit(layers: int) -> Iterator[float]:
    """The tokens a second that reading each matrix once for each would allow."""
    matrices = [
        size for name, size in tensor_shapes(shape(layers)) if len(size) == 2 and name != "token_embedding"
    ]
    meter, size = gpu_meter(), sum(map(Q8_0.nbytes, matrices))
    while True:
        yield meter.bytes_per_second() / size


@cache
def their_model(layers: int) -> Any:
    import torch
    import transformers

    settings = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096)  # 7B's, too
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


class Transformers:
    """Bare calls of the model in bf16, greedy, with its default attention and cache, and not compiled."""

    def __init__(self, layers: int) -> None:
        self._model = their_model(layers)

    def read(self, prompt: list[int]) -> None:
        self._step([prompt], None)

    def decoding(self, prompts: list[list[int]], steps: int) -> Iterator[int]:
        tokens, past = self._step(prompts, None)
        yield 0
        while True:
            for _ in range(steps):
                tokens, past = self._step(tokens, past)
            yield steps * len(prompts)

    def _step(self, tokens: list[list[int]], past: Any) -> tuple[list[list[int]], Any]:
        import torch

        with torch.inference_mode():
            ids = torch.tensor(tokens, device=self._model.device)
            # By position, since versions have different names for `past`.
            logits, past = self._model(ids, None, None, past, logits_to_keep=1)[:2]
            return logits.argmax(-1).tolist(), past  # which waits for the GPU


def rows(layers: int) -> Iterator[Row]:
    ours, theirs = partial(Ours, layers), partial(Transformers, layers)
    works: dict[str, Any] = {
        "Decode": partial(engines.decode, sequences=1, length=128, steps=STEPS),
        f"Decode, {SEQUENCES} sequences": partial(
            engines.decode, sequences=SEQUENCES, length=128, steps=STEPS
        ),
        "Prefill, 512 tokens": partial(engines.prefill, length=512),
    }
    for name, work in works.items():
        entrants = [Entrant("llamapy", partial(work, ours)), Entrant("transformers", partial(work, theirs))]
        entrants += [Entrant(LIMIT, partial(memory_limit, layers))] * (name == "Decode")
        yield Row("gpu", name, f"{layers} layers, q8_0", entrants)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-gpu", description=__doc__)
    parser.add_argument(
        "--layers", type=int, choices=range(1, 33), default=32, metavar="N", help="for a small GPU"
    )
    layers = parser.parse_args().layers
    with closing(Arena()) as arena:
        open_device("cuda", None)
        results = [Result(row.table, row.work, row.model, arena.measure(row, ROUNDS)) for row in rows(layers)]
    print(table(results, {"To transformers": ("transformers",), "Of bandwidth": (LIMIT,)}), end="")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"benchmarks: {error}")
