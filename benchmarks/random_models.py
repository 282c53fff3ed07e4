"""Models of real shapes with random q8_0 or q4_0 weights, where the trained one is not at hand."""

import struct
from pathlib import Path

import numpy as np

from llamapy.families.assembly import tensor_shapes
from llamapy.families.gemma3 import Gemma3Config
from llamapy.families.patterns import every
from llamapy.families.qwen3_moe import Qwen3MoeConfig
from llamapy.formats.checkpoint import Checkpoint, StoredTensor
from llamapy.model import Config
from llamapy.quant.formats import F32, Format
from llamapy.tokenizer import TokenizerBin

WIDTH = 0.02  # the weights' standard deviation, as `transformers` draws them
SHAPES = {  # the first two are SmolLM2's with a vocabulary of 32,000, and the third is Llama 2's
    "135M": Config(576, 1536, 30, 9, 3, 64, 32000, 4096, tied_classifier=True),
    "1.7B": Config(2048, 8192, 24, 32, 32, 64, 32000, 4096, tied_classifier=True),
    "7B": Config(4096, 11008, 32, 32, 32, 128, 32000, 4096, tied_classifier=False),
    "Gemma 3 1B": Gemma3Config(
        *(1152, 6912, 26, 4, 1, 256, 262144, 32768, True, 1e6, 1e-6),
        sliding_window=512,
        family="gemma3_text",
        full_layers=every(6, 26),
    ),
    # Qwen3-30B-A3B has 48 such layers. With these, 24 GB hold each engine's copy in Q8_0.
    "Qwen3 MoE": Qwen3MoeConfig(
        *(2048, 6144, 8, 32, 4, 128, 151936, 32768, False, 1e6, 1e-6),
        qk_norm=True,
        family="qwen3_moe",
        n_experts=128,
        experts_per_token=8,
        expert_dim=768,
    ),
}


def random_checkpoint(config: Config, format: Format) -> Checkpoint:
    tensors = {}
    for seed, (name, shape) in enumerate(tensor_shapes(config)):
        if len(shape) == 1 or name.endswith("router"):
            values = (
                np.ones((*shape, 1))
                if len(shape) == 1
                else np.random.default_rng(seed).normal(0, WIDTH, shape)
            )
            tensors[name] = StoredTensor.in_memory(values.astype(np.float32).view(np.uint8), shape, F32)
        else:  # small embeddings would drown in the first attention, and all tokens would choose alike
            loud = name == "token_embedding" and not config.tied_classifier
            tensors[name] = _random_matrix(seed, shape, format, 1 if loud else WIDTH)
    tokenizer = TokenizerBin(numbered_tokens(config.vocab_size))
    return Checkpoint("random", [Path("random")], config, tensors, tokenizer, [])


def _random_matrix(seed: int, shape: tuple[int, ...], format: Format, width: float) -> StoredTensor:
    def read(start: int, stop: int) -> np.ndarray:
        dice = np.random.default_rng([seed, start])
        blocks = np.empty((stop - start, shape[-1] // format.columns), format.row)
        blocks["codes"] = dice.integers(2**32, size=blocks["codes"].shape, dtype=np.uint32)
        deviation = 2**format.bits / 12**0.5  # of the codes
        blocks["scale"] = np.float16(width / deviation).view(np.uint16)
        return blocks.view(np.uint8)

    return StoredTensor(shape, format, read)


def numbered_tokens(count: int) -> bytes:
    """A `tokenizer.bin`."""
    pieces = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), " "]
    pieces += [f" w{index}" for index in range(len(pieces), count)]
    records = (struct.pack("<fi", -index, len(x)) + x.encode() for index, x in enumerate(pieces))
    return struct.pack("<i", max(map(len, pieces))) + b"".join(records)
