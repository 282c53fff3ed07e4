"""`python -m benchmarks.phrases`: make the table of common phrases that drafts are guessed from.

A small model asks itself questions and answers them. Its predictions after each short context are summed.
"""

import json
import math
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import llamapy
from llamapy.engine.drafting.phrases import MAX_CONTEXT, TABLE
from llamapy.system.files import write_atomically

from .files import hub_id

OPENINGS = "What", "How", "Why", "Write", "Explain", "Can you", "I", "Give me", "Describe", "Should I", "My"
TEMPERATURE = 0.7
SHORTER_WEIGHT = 1.5  # what follows a context's end counts as so many sightings of the whole context
MIN_GAIN = 0.5  # right guesses in the samples that an entry must add

type Predictions = dict[str, float]  # the chances of the likeliest next pieces of text
type Reply = list[tuple[str, Predictions]]  # each piece, with what was predicted for its place
type Context = tuple[str, ...]


def replies(model: llamapy.Model, rounds: int) -> Iterator[Reply]:
    def text(token: int) -> str:
        return model.tokenizer.piece(token).decode(errors="replace")

    for first_seed in range(0, 1000 * rounds, 1000):
        openings = list(enumerate(OPENINGS * 6, first_seed))
        asking = [model.stream(f"<|im_start|>user\n{start}", 40, seed=seed) for seed, start in openings]
        answering = [
            model.stream_chat(
                [{"role": "user", "content": start + question.text}], 160, TEMPERATURE, seed=seed, logprobs=6
            )
            for (seed, start), question in zip(openings, [x.result() for x in asking], strict=True)
            if question.finish_reason == "stop"
        ]
        for stream in answering:
            reply = []
            for step in stream.result().logprobs or ():
                likeliest = list(step.top.items())
                weights = {text(other): math.exp(logprob / TEMPERATURE) for other, logprob in likeliest}
                # The rest of the vocabulary, roughly, from the least likely of these.
                rest = 1 - sum(math.exp(logprob) for _, logprob in likeliest)
                total = sum(weights.values()) + rest * math.exp(likeliest[-1][1] * (1 / TEMPERATURE - 1)) / 2
                reply.append((text(step.token), {piece: weight / total for piece, weight in weights.items()}))
            yield reply


def table_of(samples: Iterable[Reply]) -> dict[str, tuple[str, int]]:
    sightings, sums = Counter[Context](), defaultdict[Context, Predictions](lambda: defaultdict(float))
    for reply in samples:
        pieces = tuple(piece for piece, _ in reply)
        # Only a context's first time in a reply counts. After that, prompt lookup knows it too.
        firsts = {
            pieces[end - length : end]: reply[end][1]
            for end in reversed(range(len(reply)))
            for length in range(1, min(end, MAX_CONTEXT) + 1)
        }
        for context, predictions in firsts.items():
            sightings[context] += 1
            for piece, probability in predictions.items():
                sums[context][piece] += probability

    def chance(context: Context, piece: str) -> float:
        """A rare context borrows from its shorter end."""
        if not context:
            return 0.0
        borrowed = SHORTER_WEIGHT * chance(context[1:], piece)
        return (sums[context].get(piece, 0) + borrowed) / (sightings[context] + SHORTER_WEIGHT)

    kept: dict[Context, tuple[str, float]] = {}
    for context in sorted((x for x, count in sightings.items() if count > 1), key=len):
        ends = (context[start:] for start in range(1, len(context)))
        fallback, stated = next((kept[end] for end in ends if end in kept), ("", 0.0))
        candidates = [piece for piece in (*sums[context], fallback) if piece and piece.isascii()]
        best, piece = max(((chance(context, piece), piece) for piece in candidates), default=(0.0, ""))
        # An entry earns its place with a better guess, or with a much truer chance for the same one.
        gain = best - chance(context, fallback) if piece != fallback else (best - stated) ** 2
        if gain * (sightings[context] - 1) >= MIN_GAIN:
            kept[context] = piece, best
    return {"".join(context): (piece, round(100 * best)) for context, (piece, best) in kept.items()}


def write(table: dict[str, tuple[str, int]]) -> None:
    lines = (json.dumps({context: table[context]}, separators=(",", ":"))[1:-1] for context in sorted(table))
    write_atomically({TABLE: [("{\n" + ",\n".join(lines) + "\n}\n").encode()]})


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.phrases", description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, metavar="N", help="of about 50 replies each")
    rounds = parser.parse_args().rounds
    with llamapy.load(hub_id("135M"), quantize="q8_0", speculate=False) as model:
        write(table_of(replies(model, rounds)))


if __name__ == "__main__":
    main()
