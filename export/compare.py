"""Run a checkpoint in PyTorch and its export in llamapy, and print how they differ after each layer.

    python export/compare.py CHECKPOINT EXPORT [-i PROMPT]

A Hugging Face model runs in `transformers`, and a llama2.c or Meta checkpoint in `model.py`, both in f32.
An f32 export differs by about a millionth. A jump at one layer points to that layer's weights.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from model import ModelArgs, Transformer

import llamapy
from llamapy.cli.arguments import Parser
from llamapy.families import FAMILIES
from llamapy.formats import pickles
from llamapy.formats.checkpoint import Checkpoint
from llamapy.formats.locate import open_checkpoint
from llamapy.formats.naming import META
from llamapy.progress import printable

PROMPT = "Once upon a time, there was a little girl who lived in a house at the edge of a forest."


def pytorch_model(source: Checkpoint) -> tuple[Any, list[torch.nn.Module]]:
    """With its layers."""
    config = source.config
    if source.kind == "Hugging Face folder":
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        folder = source.files[0].parent
        hf: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
        text = getattr(hf.model, "language_model", hf.model)  # of a multimodal model
        return hf, list(text.layers)
    if source.kind == "llama2.c training checkpoint":  # without our reader, so that its faults would show
        content = pickles.load(source.files[0])
        args = {key: value for key, value in content["model_args"].items() if hasattr(ModelArgs, key)}
        state = {key.removeprefix("_orig_mod."): value.float() for key, value in content["model"].items()}
    else:  # our reader joins Meta's shards
        args = {
            key: getattr(config, key) for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")
        }
        args |= {"hidden_dim": config.hidden_dim, "norm_eps": config.norm_epsilon}
        tensors = {"classifier": source.tensors["token_embedding"]} | source.tensors
        state = {META.key(n): torch.tensor(t.array()) for n, t in tensors.items()}
    extras = config.sliding_window, FAMILIES[config.family].extras, config.rope.magnitude() != 1
    if any(extras) or config.head_size * config.n_heads != config.dim:
        raise llamapy.Error("model.py is the plain LLaMA; give this model's Hugging Face folder")
    with torch.device("meta"):  # no memory for weights that are about to be replaced
        model = Transformer(ModelArgs(**args))
    model.load_state_dict({key: state[key] for key in model.state_dict()}, assign=True)
    model.frequencies = torch.tensor(config.rope.frequencies())
    return model, list(model.layers)


def pytorch_stages(source: Checkpoint, tokens: list[int]) -> list[np.ndarray]:
    model, layers = pytorch_model(source)
    stages: list[torch.Tensor] = []
    layers[0].register_forward_pre_hook(lambda _, inputs: stages.append(inputs[0].clone()))
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: stages.append(output.clone()))
    with torch.no_grad():
        result = model(torch.tensor([tokens]))
    return [stage[0].numpy() for stage in (*stages, getattr(result, "logits", result))]


def llamapy_stages(model: llamapy.Model, tokens: list[int]) -> list[np.ndarray]:
    """The embedding, which some families scale, each layer's last node, and the logits."""
    stages = {}
    for node, values in model.trace(tokens):
        if node.layer is not None or node.name in ("embed", "scale_embed"):
            stages[node.layer] = values
    return [*stages.values(), values]


def compare(options: argparse.Namespace) -> None:
    source, model = (
        open_checkpoint(options.checkpoint, options.tokenizer),
        llamapy.load(options.export, options.tokenizer),
    )
    if any(
        getattr(source.config, key) != getattr(model.config, key) for key in ("dim", "n_layers", "vocab_size")
    ):
        raise llamapy.Error("the two models differ in shape, so one is no export of the other")
    tokens = model.prompt_tokens(options.prompt)
    if source.tokenizer.encode(options.prompt, source.tokenizer.adds_bos or not options.prompt) != tokens:
        print("the two tokenizers differ on this prompt; both models get the export's tokens")
    theirs, ours = pytorch_stages(source, tokens), llamapy_stages(model, tokens)

    print(f"{'after':12}{'largest value':>16}{'largest difference':>20}{'relative error':>16}")
    names = ["embedding", *(f"layer {index}" for index in range(model.config.n_layers)), "logits"]
    for name, expected, actual in zip(names, theirs, ours, strict=True):
        difference = actual - expected
        relative = np.linalg.norm(difference) / np.linalg.norm(expected)
        print(f"{name:12}{abs(expected).max():16.3f}{abs(difference).max():20.2e}{relative:16.2e}")
    same = (theirs[-1].argmax(axis=1) == ours[-1].argmax(axis=1)).sum()
    print(f"the likeliest next token is the same at {same} of {len(tokens)} positions")


if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("export")
    parser.add_argument("-i", "--prompt", default=PROMPT)
    parser.add_argument("-z", "--tokenizer", help="for a checkpoint that has none")
    try:
        compare(parser.parse_args())
    except llamapy.Error as error:
        sys.exit(f"compare.py: {printable(str(error))}")
