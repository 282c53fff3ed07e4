"""Models of real shapes with random q8_0 or q4_0 weights, for machines that cannot download one."""

from pathlib import Path

import numpy as np

from llamapy.families.assembly import tensor_shapes
from llamapy.formats.checkpoint import Checkpoint, StoredTensor
from llamapy.model import Config
from llamapy.quant.formats import F32, Format
from llamapy.tokenizer import TokenizerBin

from .files import numbered_tokens

SHAPES = {  # SmolLM2's two with a vocabulary of 32,000, and Llama 2's
    "135M": Config(576, 1536, 30, 9, 3, 64, 32000, 4096, tied_classifier=True),
    "1.7B": Config(2048, 8192, 24, 32, 32, 64, 32000, 4096, tied_classifier=True),
    "7B": Config(4096, 11008, 32, 32, 32, 128, 32000, 4096, tied_classifier=False),
}


def random_checkpoint(config: Config, format: Format) -> Checkpoint:
    shapes = enumerate(tensor_shapes(config))
    tensors = {name: _random_tensor(seed, shape, format) for seed, (name, shape) in shapes}
    return Checkpoint("random", [Path("random")], config, tensors, TokenizerBin(numbered_tokens()), [])


def _random_tensor(seed: int, shape: tuple[int, ...], format: Format) -> StoredTensor:
    if len(shape) == 1:
        return StoredTensor.in_memory(np.ones((*shape, 1), np.float32).view(np.uint8), shape, F32)

    def read(start: int, stop: int) -> np.ndarray:
        dice = np.random.default_rng([seed, start])
        blocks = np.empty((stop - start, shape[1] // format.columns), format.row)
        blocks["codes"] = dice.integers(2**32, size=blocks["codes"].shape, dtype=np.uint32)
        deviation = 2**format.bits / 12**0.5  # of the codes. `transformers` draws weights 0.02 wide
        blocks["scale"] = np.float16(0.02 / deviation).view(np.uint16)
        return blocks.view(np.uint8)

    return StoredTensor(shape, format, read)
