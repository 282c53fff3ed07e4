"""What a schema, a regex or a tool grammar costs in decoding, and what drafting its forced tokens gains."""

import argparse
import statistics
import time
from collections import defaultdict
from typing import Any

import llamapy
from llamapy.progress import no_progress

ROUNDS, TOKENS = 9, 96
STORY = [{"role": "user", "content": "Write a long story about a dog."}]
NOTE = "Order 5521: Ana Ruiz of Lisbon bought 3 lamps for 120 euros on Monday. She has paid."
FIELDS = {"order_number": "integer", "customer_name": "string", "customer_city": "string"}
FIELDS |= {"number_of_items": "integer", "total_price_in_euros": "integer", "has_been_paid": "boolean"}
EXTRACT = [{"role": "user", "content": f"{NOTE}\n\nGive JSON with {', '.join(FIELDS)}."}]


def record(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def weather(city: str) -> str:
    """The weather in a city."""
    return city


GRAMMARS: dict[str, dict[str, Any]] = {
    "Schema, a long string": {"json_schema": record({"story": {"type": "string", "minLength": 900}})},
    "Schema, numbers": {"json_schema": {"type": "array", "items": {"type": "number"}, "minItems": 99}},
    "Regex, digits": {"regex": r"(\d{1,3} ){99}"},
    "Regex, any line": {"regex": r"[^\n]{900}"},
    "Regex, counted words": {"regex": r"([A-Za-z]+[ ,.]+){200}"},
    "Tools, before a call": {"tools": [weather], "logit_bias": {2: -100}},
}


def decoded(
    model: llamapy.Model, prompt: list[int] | None, messages: Any, **options: Any
) -> tuple[float, Any]:
    """Seconds from the first token on. A `prompt` is continued freely."""
    stream = (
        model.stream(prompt, ignore_eos=True, **options) if prompt else model.stream_chat(messages, **options)
    )
    stream.prefill(no_progress)
    start, done = time.perf_counter(), stream.result()
    return time.perf_counter() - start, done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = llamapy.load(parser.parse_args().model, quantize="q8_0", speculate=False)
    print("| Time for a token, over that of free text | Greedy | Sampled |\n|---|---|---|")
    for name, options in GRAMMARS.items():
        ratios = defaultdict(list)
        prompt = model.chat_tokens(STORY, tools=options.get("tools"))
        for seed in range(ROUNDS):
            for temperature in 0, 0.7:
                sampling = {"temperature": temperature, "seed": seed}
                held, done = decoded(model, None, STORY, max_tokens=TOKENS, **sampling | options)
                free, _ = decoded(model, prompt, None, max_tokens=len(done.tokens), **sampling)
                ratios[temperature].append(held / free)
        print(f"| {name} |", *(f"{statistics.median(values):.2f} |" for values in ratios.values()))

    schema, speeds = record({name: {"type": kind} for name, kind in FIELDS.items()}), defaultdict(list)
    for _ in range(ROUNDS):
        model.speculate = False
        plain, expected = decoded(model, None, EXTRACT, temperature=0, json_schema=schema)
        model.speculate = True
        drafted, done = decoded(model, None, EXTRACT, temperature=0, json_schema=schema)
        free, _ = decoded(model, model.chat_tokens(EXTRACT), None, temperature=0, max_tokens=len(done.tokens))
        assert done == expected
        speeds["the same without drafts"].append(plain / drafted)
        speeds["as many tokens of free text"].append(free / drafted)
    for name, values in speeds.items():
        print(f"Extraction to JSON beside {name}: {statistics.median(values):.2f} times the rate")


if __name__ == "__main__":
    main()
