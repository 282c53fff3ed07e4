"""What programs call: `load`, the `Model` that it returns, and `export`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Number
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from .backends.cpu.cores import usable_cores
from .convert import choose_formats, converted, load_weights
from .engine import Engine, Request
from .errors import Error
from .exporting import Exported, export_checkpoint
from .formats.checkpoint import Checkpoint
from .formats.locate import PathLike, open_checkpoint
from .formats.targets import TARGETS
from .perplexity import Perplexity, cut_into_windows, measure
from .progress import Progress, no_progress
from .sampler import Sampler
from .tokenizer import TextStream
from .tokenizer.base import checked_ids

Prompt = str | Sequence[int]

SMALL_MODEL_BYTES = 2 << 20  # below this, handing work to another core takes longer than the work
MOST_THREADS = 1024
MOST_CHARACTERS_PER_TOKEN = 256  # above any real vocabulary's longest piece


@dataclass(frozen=True)
class Completion:
    """The new part of a text."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop" or "length"


class Stream(Iterator[str]):
    """Text as it is generated. Closing or dropping the stream cancels the rest."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request, self._prompt_length = engine, request, len(request.tokens)
        engine.submit(request)

    def __next__(self) -> str:
        if piece := self._engine.next_piece(self._request):
            return piece
        raise StopIteration

    def close(self) -> None:
        self._request.cancel()

    __del__ = close

    @property
    def tokens(self) -> list[int]:
        return self._request.tokens[self._prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        return self._request.finish_reason


def load(
    source: PathLike,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    context: int | None = None,
    quantize: str | None = None,
    *,
    progress: Progress = no_progress,
) -> "Model":
    """Open a `.bin`, GGUF or PyTorch file, a Hugging Face or Meta folder, or a hub id."""
    if quantize not in (None, "q8_0", "q4_0"):
        raise Error(f"quantize is {quantize!r}, but must be 'q8_0' or 'q4_0'")
    return Model(open_checkpoint(source, tokenizer, progress), threads, context, quantize, progress)


def export(
    source: PathLike,
    output: PathLike,
    dtype: str | None = None,
    *,
    format: str | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> Exported:
    """Write anything that `load` opens in a file format, with its matrices in `dtype` or as stored."""
    path = Path(output).expanduser()
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "bin")
    if format not in TARGETS:
        raise Error(f"the format {format!r} is unknown; choose from {', '.join(TARGETS)}")
    if dtype not in (None, *(dtypes := TARGETS[format].dtypes)):
        raise Error(f"the {format} format cannot have the dtype {dtype!r}; choose from {', '.join(dtypes)}")
    return export_checkpoint(
        open_checkpoint(source, tokenizer, progress), path, dtype, format, force, progress
    )


def choose_threads(threads: int | None, weight_bytes: int) -> int:
    if threads is None:
        return 1 if weight_bytes < SMALL_MODEL_BYTES else usable_cores()
    return _whole_number("threads", threads, 1, MOST_THREADS)


def choose_context(context: int | None, trained: int) -> int:
    return trained if context is None else _whole_number("context", context, 1, trained)


class Model:
    """A loaded model. Threads may share it, and their requests then run in one batch."""

    def __init__(
        self,
        source: Checkpoint,
        threads: int | None,
        context: int | None,
        quantize: str | None,
        progress: Progress,
    ) -> None:
        source = converted(source, choose_formats(source, quantize))
        self.config, self.tokenizer = source.config, source.tokenizer
        self.context = choose_context(context, self.config.seq_len)
        self.threads = choose_threads(threads, sum(t.format.nbytes(t.shape) for t in source.tensors.values()))
        self.weights = load_weights(source, progress)
        self._stop_ids = frozenset(source.stop_ids)
        engine = Engine(self.config, self.weights, self.tokenizer.vocab_size, self.threads)
        self._engine: Engine | None = engine

    @overload
    def generate(self, prompt: Prompt, *arguments: Any, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[Prompt], *arguments: Any, **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, *arguments: Any, **options: Any) -> Any:
        """Continue a prompt, or a list of prompts as one batch. The options are those of `stream`."""
        many = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Number))
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self.stream(one, *arguments, **options)))
                for one in (prompt if many else [prompt])
            ]
            done = [Completion("".join(s), s.tokens, str(s.finish_reason)) for s in streams]
        return done if many else done[0]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        top_p: float = 0.9,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Stream:
        """The continuation, in strings that join to `generate`'s text."""
        stop = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(string, str) and string for string in stop):
            raise Error("each stop string must be a string, and not empty")
        tokens = self.prompt_tokens(prompt)
        limit = self.context + 1  # the last position's logits still give a token, which is never fed back
        if max_tokens is not None:
            limit = min(limit, len(tokens) + _whole_number("max_tokens", max_tokens, 0))
        sampler, text = Sampler(temperature, top_p, seed), TextStream(self.tokenizer, tokens, stop)
        request = Request(tokens, limit, sampler, frozenset() if ignore_eos else self._stop_ids, text)
        return Stream(self._open_engine(), request)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32, (len(token_ids), vocab_size): row i scores the token that follows the first i + 1."""
        tokens = self._checked(token_ids)
        logits = np.empty((len(tokens), self.config.vocab_size), np.float32)
        with closing(self._open_engine().logit_rows(tokens)) as rows:
            for index, row in enumerate(rows):
                logits[index] = row
        return logits

    def perplexity(
        self,
        text: str,
        context: int | None = None,
        chunks: int | None = None,
        against: "Model | None" = None,
        *,
        progress: Progress = no_progress,
    ) -> Perplexity:
        """Score a text in separate chunks of `context` tokens, and compare with a reference model."""
        longest = min(self.context, (against or self).context)
        context = _whole_number("context", min(512, longest) if context is None else context, 3, longest)
        chunks = None if chunks is None else _whole_number("chunks", chunks, 1)
        windows = cut_into_windows(self.tokenizer, text, context, chunks)
        if against and cut_into_windows(against.tokenizer, text, context, chunks) != windows:
            raise Error("the two models tokenise this text differently, so their predictions do not compare")
        for model, window in product([self, against or self], windows):
            model._checked(window)
        reference = against._open_engine().logit_rows if against else None
        return measure(windows, self._open_engine().logit_rows, reference, progress)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """The ids that generation starts from. Text gets BOS if the model expects it; ids never do."""
        if isinstance(prompt, str):
            if len(prompt) > self.context * MOST_CHARACTERS_PER_TOKEN:
                raise Error(
                    f"the prompt has {len(prompt):,} characters, but the context holds {self.context} tokens"
                )
            prompt = self.tokenizer.encode(prompt, bos=self.tokenizer.adds_bos or not prompt)
        tokens = self._checked(prompt)
        if not tokens:
            raise Error("the prompt has no tokens, and no BOS to start from; give a prompt")
        return tokens

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
            del self.weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        """Kernels check no bounds, so every token passes through here."""
        tokens = checked_ids(token_ids, self.config.vocab_size)
        if len(tokens) > self.context:
            raise Error(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.context}; shorten it"
            )
        return tokens

    def _open_engine(self) -> Engine:
        if not self._engine:
            raise Error("the model is closed")
        return self._engine


def _whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < least or (most is not None and int(value) > most):
        allowed = f"from {least} up" if most is None else f"from {least} to {most}"
        raise Error(f"{name} is {value!r}, but must be a whole number {allowed}")
    return int(value)
