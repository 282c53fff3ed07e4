"""`llamapy bench`: prefill and decode rates, through the calls that programs use."""

import random
import statistics
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from ..api import Model, Prompt
from ..backends.cpu.bandwidth import BandwidthMeter
from ..backends.cpu.target import current_target
from ..engine.scheduler import MAX_RUNNING
from ..errors import Error, whole_number
from .common import load_model, print_report

if TYPE_CHECKING:
    from ..backends.cuda.bandwidth import CopyMeter

ROUNDS = range(5)


def main(options: Namespace) -> None:
    with load_model(options) as model:
        model.speculate = False  # drafts would hide how near to the memory limit a step is
        prompt_tokens = min(512, model.context) if options.prompt_tokens is None else options.prompt_tokens
        new_tokens = min(128, model.context) if options.max_tokens is None else options.max_tokens
        if not (0 < prompt_tokens <= model.context and 0 < new_tokens <= model.context):
            raise Error(f"--prompt-tokens and --max-tokens must be from 1 to the context, {model.context}")
        prefill = statistics.median(prompt_tokens / seconds(model, prompt_tokens, 1) for _ in ROUNDS)
        # Taking turns, because what a shared machine can read changes from one second to the next.
        on_gpu = model.gpu_layers == model.config.n_layers
        meter = gpu_meter() if on_gpu else BandwidthMeter(model.threads)
        turns = [(new_tokens / seconds(model, 1, new_tokens), meter.bytes_per_second()) for _ in ROUNDS]
        decode, bandwidth = map(statistics.median, zip(*turns, strict=True))
        if options.sequences is not None:
            count = whole_number("--sequences", options.sequences, 1, MAX_RUNNING)
            length = min(128, model.context // 2)
            rates = [[decode_rate(model, n, length, new_tokens) for n in (1, count)] for _ in ROUNDS]
        if options.draft is not None:
            speedup = statistics.median(draft_speedup(model, new_tokens, seed) for seed in ROUNDS)
        read = model.bytes_per_token * decode
    on_host = "numpy" if options.device == "numpy" else current_target().instruction_set
    kernels, machine = ("cuda", "GPU") if on_gpu else (on_host, "machine")

    facts = {
        "prompt_tokens": prompt_tokens,
        "prefill_tokens_per_second": prefill,
        "new_tokens": new_tokens,
        "decode_tokens_per_second": decode,
        "decode_gb_per_second": read / 1e9,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "bandwidth_share": read / bandwidth,
        "kernels": kernels,
        "threads": model.threads,
        "gpu_layers": model.gpu_layers,
    }
    lines = {
        "prefill": f"{prefill:,.0f} tokens/s ({prompt_tokens} tokens)",
        "decode": f"{decode:,.1f} tokens/s ({new_tokens} tokens)",
        "memory": f"decode reads {read / 1e9:.1f} GB/s",
        "limit": f"this {machine} reads {bandwidth / 1e9:.1f} GB/s; decode reaches {read / bandwidth:.0%}",
        "kernels": f"{kernels}, {model.threads} thread{'s' * (model.threads > 1)}",
    }
    if model.gpu_layers and not on_gpu:
        lines["GPU"] = f"{model.gpu_layers} of {model.config.n_layers} layers; the limit is the CPU's alone"
    if options.sequences is not None:
        total = statistics.median(many for _, many in rates)
        gain = statistics.median(many / one for one, many in rates)
        facts |= {"sequences": count, "batch_tokens_per_second": total, "batch_speedup": gain}
        lines["batch"] = f"{total:,.0f} tokens/s in {count} sequences, {gain:.1f} times the rate of one"
    if options.draft is not None:
        facts["draft_speedup"], lines["draft"] = speedup, f"{speedup:.2f} times the rate of plain decoding"
    print_report(options, facts, lines)


def gpu_meter() -> CopyMeter:
    from ..backends.cuda.bandwidth import CopyMeter

    return CopyMeter()


def seconds(model: Model, prompt_tokens: int, new_tokens: int) -> float:
    """One call of `generate`, with the default sampler, on a new random prompt."""
    prompt = random.choices(range(model.tokenizer.vocab_size), k=prompt_tokens)
    start = time.perf_counter()
    model.generate(prompt, max_tokens=new_tokens, ignore_eos=True)
    return time.perf_counter() - start


def draft_speedup(model: Model, new_tokens: int, seed: int) -> float:
    """On the start of a story: after random tokens, there is nothing to agree on."""
    times = []
    for model.speculate in False, True:
        start = time.perf_counter()
        model.generate("Once upon a time", new_tokens, seed=seed, ignore_eos=True)
        times.append(time.perf_counter() - start)
    return times[0] / times[1]


def decode_rate(model: Model, sequences: int, prompt_tokens: int, new_tokens: int) -> float:
    """In total. The first call leaves the prompts in the cache, so the second only decodes."""
    ids = range(model.tokenizer.vocab_size)
    prompts: list[Prompt] = [random.choices(ids, k=prompt_tokens or 1) for _ in range(sequences)]
    model.generate(prompts, max_tokens=1)
    start = time.perf_counter()
    done = model.generate(prompts, max_tokens=new_tokens, ignore_eos=True)
    return sum(len(one.tokens) for one in done) / (time.perf_counter() - start)
