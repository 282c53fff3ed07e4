"""The texts to calibrate on: the user's as far as they reach, and for the rest what the model writes."""

import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle

from ..api import Model
from ..backends.kv_memory import page_bytes
from ..errors import Error
from ..families.assembly import cache_layers
from ..formats.checkpoint import Checkpoint
from ..kv_cache import pages_for
from ..loading.devices import DeviceChoice
from ..loading.plan import LoadPlan
from ..progress import Progress, notice
from ..quant.formats import Q8_0
from ..tokenizer import Tokenizer

MAX_AT_ONCE, CACHE_BYTES = 48, 3 << 30  # in a batch of texts being sampled
CHARACTERS_PER_TOKEN = 12  # more than real text has
KINDS = "chat", "free", "prose", "free", "prose"  # the texts take turns with these
# Left to itself, a tuned model writes mostly code and advice. These lead it to other kinds of prose.
OPENINGS = (
    "Chapter 3\n\nThat evening, {}",
    "The history of {} begins in",
    "LONDON, Tuesday. Officials said that {}",
    "{} (born",
    "Review: the film {}",
    "Hier soir, {}",
    "The town of {} lies",
    "Dear {},",
    "During the war, the {}",
    "{} is a species of",
)


def calibration_texts(
    source: Checkpoint, text: str | None, count: int, length: int, seed: int, progress: Progress
) -> list[list[int]]:
    """`count` lists of `length` tokens."""
    texts = [] if text is None else excerpts(source.tokenizer, text.strip(), count, length)
    given = sum(map(len, texts))
    if given == count * length:
        return texts
    if texts:
        notice(f"the text has {given:,} tokens; the model writes {count * length - given:,} more")

    text_bytes = pages_for(length) * page_bytes(cache_layers(source.config, Q8_0))
    at_once, dice = min(max(CACHE_BYTES // text_bytes, 1), MAX_AT_ONCE), random.Random(seed)
    plan = LoadPlan([source], DeviceChoice(), None, length, "q4_0", (at_once + 1) * text_bytes, False)
    with Model(plan, progress) as model:
        kinds = dict(zip(range(len(texts), count), cycle(KINDS)))
        openings = cycle(OPENINGS)
        texts += [_opening(model, dice, kind, openings)[: length - 1] for kind in kinds.values()]
        # After a text's end, a chat model goes on with a chat. So the others must not end.
        endless = dict.fromkeys(source.ending_ids(), -100)
        sample = partial(model.stream, temperature=1, top_p=1, ignore_eos=True)
        for start in range(0, count, at_once):
            progress("sampling", start, count)
            streams = {}
            for index in range(count)[start : start + at_once]:
                room, bias = length - len(texts[index]), None if kinds.get(index) == "chat" else endless
                streams[index] = sample(texts[index], room, seed=dice.getrandbits(64), logit_bias=bias)
            for index, stream in streams.items():
                texts[index] += stream.result().tokens
    progress("sampling", count, count)
    return texts


def excerpts(tokenizer: Tokenizer, text: str, count: int, length: int) -> list[list[int]]:
    """At most `count`, spread over the text. Only the last of a short text may be under `length` tokens."""
    size = CHARACTERS_PER_TOKEN * length
    if len(text) > count * size:  # tokenise no more than is needed
        starts = [index * len(text) // count for index in range(count)]
        text = "\n".join(text[start : start + size] for start in starts)
    tokens, room = tokenizer.encode(text), length - len(tokenizer.prefix)
    step = max(room, len(tokens) // count)
    return [tokenizer.prefix + tokens[start : start + room] for start in range(0, len(tokens), step)[:count]]


def _opening(model: Model, dice: random.Random, kind: str, openings: Iterator[str]) -> list[int]:
    """A random token sets each text off on a subject, and in a language, of its own."""
    tokenizer = model.tokenizer
    token = dice.randrange(tokenizer.vocab_size)
    word = tokenizer.decode([token])
    if kind == "chat":
        with suppress(Error):  # not every model can chat
            return model.chat_tokens([{"role": "user", "content": word}])
    if kind == "prose":
        return tokenizer.prefix + tokenizer.encode(next(openings).format(word.strip().title()))
    return [*tokenizer.prefix, token]
