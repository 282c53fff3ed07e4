"""`llamapy info`: describe a model without loading its weights."""

import math
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from typing import Any

from ..backends.cpu.target import current_target
from ..backends.kv_memory import page_bytes
from ..engine.runner import batch_capacity
from ..families import FAMILIES
from ..kv_cache import PAGE
from ..loading.plan import plan_load
from ..loading.resources import cache_bytes
from ..progress import megabytes
from .common import loading_options, print_report, progress_bars


def main(options: Namespace) -> None:
    with progress_bars() as progress:
        plan = plan_load(**loading_options(options), progress=progress)
    model, cache, context, threads = plan.models[0], plan.caches[0], plan.context, plan.threads
    source, config, tokenizer = model.source, model.source.config, model.source.tokenizer
    formats: Counter[str] = Counter()
    for name, format in model.formats.items():
        formats[format.name] += model.size(name)
    weight_bytes, pages = sum(one.weight_bytes for one in plan.models), cache.groups[0].limit
    limit_bytes, target = sum(cache_bytes(one.layers, pages) for one in plan.models), current_target()
    token_bytes = sum(page_bytes(one.groups[0].layers) for one in plan.caches) // PAGE
    kernels = "numpy" if options.device == "numpy" else target.instruction_set
    groups = [group for one in plan.caches for group in one.groups]
    context_bytes = sum(
        page_bytes(x.layers) * x.pages_for_prompt(context, [], batch_capacity(config)) for x in groups
    )
    parameters = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    weight_bytes += 4 * parameters if kernels == "numpy" else 0  # its float32 copies
    file_bytes = sum(file.stat().st_size for file in source.files)

    mapped = all(x.tiled and x.format is model.formats[n] for n, x in source.tensors.items() if x.shape[1:])

    scaling, template = config.rope_scaling, bool(source.metadata.get("chat_template"))
    window, stop_ids = config.sliding_window, source.ending_ids()
    extras = window and f"a window of {window}", FAMILIES[config.family].extras
    attention = [f"{config.n_heads} heads of {config.head_size}", f"{config.n_kv_heads} KV heads"]

    facts: dict[str, Any] = {
        "format": source.kind,
        "file_bytes": file_bytes,
        "mapped": mapped,
        "config": asdict(config),
        "parameters": parameters,
        "weight_bytes": dict(formats),
        "bytes_read_per_token": model.bytes_per_token,
        "tokenizer": {"kind": tokenizer.kind, "vocab_size": tokenizer.vocab_size, "stop_ids": stop_ids},
        "chat_template": template,
        "context": context,
        "kv_cache_bytes_per_token": token_bytes,
        "memory_bytes": weight_bytes + context_bytes,
        "cache_memory_bytes": limit_bytes,
        "kernels": kernels,
        "threads": threads,
        "gpu_layers": plan.gpu_layers,
    }
    lines = {
        "format": f"{source.kind}, {megabytes(file_bytes)}",
        "start": "at once: the file is mapped"
        if mapped
        else "after reading every weight; a .bin from `llamapy export` is mapped, and starts at once",
        "parameters": f"{parameters:,}, {'tied' if config.tied_classifier else 'separate'} classifier",
        "shape": f"{config.family}, {config.n_layers} layers, dim {config.dim}, hidden {config.hidden_dim}",
        "vocabulary": f"{config.vocab_size}",
        "attention": ", ".join(attention + [extra for extra in extras if extra]),
        "RoPE base": f"{config.rope_theta:g}" + (f", with {scaling.kind} scaling" if scaling else ""),
        "weights": ", ".join(f"{megabytes(size)} of {name}" for name, size in formats.most_common()),
        "tokenizer": f"{tokenizer.kind}, {tokenizer.vocab_size} tokens, stops at {stop_ids}",
        "chat template": "yes" if template else "none",
        "context": f"{context} tokens, {token_bytes / 1e3:,.1f} kB of {cache.layers[0].dtype} KV cache each",
        "memory": f"{megabytes(weight_bytes)}, and {megabytes(context_bytes)} more for a full context",
        "cache limit": f"{megabytes(limit_bytes)}, or {pages * PAGE:,} tokens in all",
        "kernels": f"{kernels} on {target.cpu}, {threads} thread{'s' * (threads > 1)}",
    }
    if experts := facts["config"].get("n_experts"):
        chosen, read = facts["config"]["experts_per_token"], megabytes(model.bytes_per_token)
        lines["experts"] = f"{chosen} of {experts} in a layer, so a token reads {read}"
    if plan.gpu_layers:
        lines["GPU"] = f"{plan.gpu_layers} of {config.n_layers} layers, and the classifier"
    print_report(options, facts, lines)
