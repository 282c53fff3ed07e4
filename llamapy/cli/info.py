"""`llamapy info`: describe a model without loading its weights."""

import math
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from ..backends.cpu.target import current_target
from ..backends.kv_memory import page_bytes
from ..convert.dtypes import choose_formats
from ..engine.loop import BATCH_CAPACITY
from ..formats.locate import open_checkpoint, open_draft
from ..kv_cache.pages import PAGE
from ..loading.devices import divide_memory, open_gpu
from ..loading.resources import Footprint, choose_context, choose_threads
from ..progress import megabytes
from ..quant.formats import padded
from .common import print_report, progress_bars


def main(options: Namespace) -> None:
    gpu = open_gpu(options.device, options.gpu_layers)
    with progress_bars() as progress:
        source = open_checkpoint(options.model, options.tokenizer, progress)
        drafts = (
            [] if options.draft is None else [open_draft(options.draft, options.tokenizer, source, progress)]
        )
    config, tokenizer, target = source.config, source.tokenizer, current_target()
    models = [Footprint.of(one, choose_formats(one, options.quantize)) for one in (source, *drafts)]
    formats: Counter[str] = Counter()
    for format, size in models[0].tensors.values():
        formats[format.name] += size
    (cache, *_), (offload, *_) = divide_memory(
        models, options.context, options.cache_memory, gpu, BATCH_CAPACITY
    )
    weight_bytes = sum(model.weight_bytes for model in models)
    token_bytes = sum(page_bytes(model.layers) for model in models) // PAGE
    context = choose_context(options.context, config.seq_len, cache)
    threads, cache_tokens = choose_threads(options.threads, formats.total()), cache.limit * PAGE
    cache_bytes = token_bytes * padded(context, PAGE)
    parameters = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    file_bytes = sum(file.stat().st_size for file in source.files)

    scaling, template = config.rope_scaling, bool(source.metadata.get("chat_template"))
    extras = {
        f"a window of {config.sliding_window}": config.sliding_window,
        "biases": config.qkv_bias,
        "q and k norms": config.qk_norm,
    }
    attention = [f"{config.n_heads} heads of {config.head_size}", f"{config.n_kv_heads} KV heads"]

    facts = {
        "format": source.kind,
        "file_bytes": file_bytes,
        "config": asdict(config),
        "parameters": parameters,
        "weight_bytes": dict(formats),
        "tokenizer": {
            "kind": tokenizer.kind,
            "vocab_size": tokenizer.vocab_size,
            "stop_ids": source.ending_ids(),
        },
        "chat_template": template,
        "context": context,
        "kv_cache_bytes_per_token": token_bytes,
        "memory_bytes": weight_bytes + cache_bytes,
        "cache_memory_bytes": cache_tokens * token_bytes,
        "kernels": target.instruction_set,
        "threads": threads,
        "gpu_layers": offload.layers if offload else 0,
    }
    lines = {
        "format": f"{source.kind}, {megabytes(file_bytes)}",
        "parameters": f"{parameters:,}, {'tied' if config.tied_classifier else 'separate'} classifier",
        "shape": f"{config.n_layers} layers, dim {config.dim}, hidden {config.hidden_dim}",
        "vocabulary": f"{config.vocab_size}",
        "attention": ", ".join(attention + [extra for extra, present in extras.items() if present]),
        "RoPE base": f"{config.rope_theta:g}" + (f", with {scaling.kind} scaling" if scaling else ""),
        "weights": ", ".join(f"{megabytes(size)} of {name}" for name, size in formats.most_common()),
        "tokenizer": f"{tokenizer.kind}, {tokenizer.vocab_size} tokens, stops at {source.ending_ids()}",
        "chat template": "yes" if template else "none",
        "context": f"{context} tokens, {token_bytes / 1e3:,.1f} kB of {cache.layers[0].dtype} KV cache each",
        "memory": f"{megabytes(weight_bytes)}, and {megabytes(cache_bytes)} more for a full context",
        "cache limit": f"{megabytes(cache_tokens * token_bytes)}, or {cache_tokens:,} tokens in all",
        "kernels": f"{target.instruction_set} on {target.cpu}, {threads} thread{'s' * (threads > 1)}",
    }
    if offload:
        lines["GPU"] = f"{offload.layers} of {config.n_layers} layers, and the classifier"
    print_report(options, facts, lines)
