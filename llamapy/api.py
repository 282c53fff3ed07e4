"""What programs call: `load`, and the `Model` that it returns."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from .chat.conversation import Message
from .convert.dtypes import converted
from .convert.memory import load_tensors
from .engine.drafting.draft_model import DraftModel
from .engine.drafting.drafter import Drafter
from .engine.drafting.phrases import PhraseBook
from .engine.editing import SequenceEditor
from .engine.loop import Engine
from .engine.runner import ModelRunner
from .engine.starting import Prompt, Starter
from .errors import Error, whole_number
from .formats.locate import PathLike
from .generating import Generating
from .graph import Graph
from .loading.plan import LoadPlan, plan_load
from .loading.resources import SMALL_MODEL_BYTES
from .progress import Progress, no_progress
from .system.inputs import Inputs
from .tokenizer.base import checked_ids

if TYPE_CHECKING:  # generating does not need these, so the methods that do import them
    from .analysis.perplexity import Perplexity
    from .analysis.tracing import Trace


class Session(NamedTuple):
    tokens: list[int]
    messages: list[Message] | None


def load(
    source: PathLike,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    context: int | None = None,
    quantize: str | None = None,
    speculate: bool | None = None,
    draft: PathLike | None = None,
    device: str = "cpu",
    gpu_layers: int | None = None,
    *,
    cache_memory: int | str | None = None,
    cache_type: str = "auto",
    chat_template: str | None = None,
    lora: PathLike | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Open a `.bin`, GGUF or PyTorch file, a Hugging Face or Meta folder, an adapter, or a hub id."""
    options: dict[str, Any] = {"threads": threads, "context": context, "quantize": quantize}
    options |= {"cache_memory": cache_memory, "speculate": speculate, "chat_template": chat_template}
    options |= {"cache_type": cache_type, "lora": lora}
    with Inputs() as inputs:
        plan = plan_load(source, tokenizer, draft, device, gpu_layers, progress, **options)
    model = Model(plan, progress)
    inputs.check_unchanged()
    return model


class Model(Generating):
    """A loaded model. Threads may share it, and their requests then run in one batch."""

    def __init__(self, plan: LoadPlan, progress: Progress = no_progress) -> None:
        # Converting checks the files, so a damaged one shows before any weight is read.
        source, *drafts = sources = [converted(model.source, model.formats) for model in plan.models]
        self.config, self.tokenizer, self.metadata = source.config, source.tokenizer, source.metadata
        self.context, self.threads, self.gpu_layers = plan.context, plan.threads, plan.gpu_layers
        self.bytes_per_token = plan.models[0].bytes_per_token  # of the weights, that a step reads
        runner, *self._drafts = (
            ModelRunner(one, load_tensors(one.tensors, progress), cache, placement)
            for one, cache, placement in zip(sources, plan.caches, plan.placements, strict=True)
        )
        self.weights = runner.weights

        drafter = None
        if drafts or plan.models[0].weight_bytes >= SMALL_MODEL_BYTES:
            shared_ids = min(one.tokenizer.vocab_size for one in sources)
            drafter = Drafter(PhraseBook(self.tokenizer), *(DraftModel(x, shared_ids) for x in self._drafts))
        self._starter: Starter | None = Starter(Engine(runner, drafter), source, self.context, plan.speculate)
        self._cache = SequenceEditor(self.engine, self.context)

    @property
    def starter(self) -> Starter:
        """For a front end, such as the server, that needs more than `generate` and `chat`."""
        if not self._starter:
            raise Error("the model is closed")
        return self._starter

    @property
    def engine(self) -> Engine:
        return self.starter.engine

    @property
    def speculate(self) -> bool:
        """For the requests that start from now on."""
        return self.starter.speculate

    @speculate.setter
    def speculate(self, speculate: bool) -> None:
        self.starter.speculate = speculate

    @property
    def cache(self) -> SequenceEditor:
        _ = self.engine  # a closed model has none
        return self._cache

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, and of the settings that they are computed with."""
        return self.engine.runner.fingerprint

    def save_session(self, path: PathLike, prompt: Prompt, messages: Sequence[Message] | None = None) -> None:
        """Save a text's keys and values, computing those that are not in the cache."""
        if not isinstance(prompt, str):  # a reply can end one token past the context
            prompt = checked_ids(prompt, self.config.vocab_size)
            prompt = prompt[:-1] if len(prompt) == self.context + 1 else prompt
        with closing(SequenceEditor(self.engine, self.context)) as cache:
            cache.assign(0, self.prompt_tokens(prompt))
            cache.save(0, path, messages)

    def load_session(self, path: PathLike) -> Session:
        """Put saved keys and values in the cache, where any prompt that starts alike finds them."""
        with closing(SequenceEditor(self.engine, self.context)) as cache:
            messages = cache.load(0, path)
            return Session(cache.tokens(0), messages)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32, (len(token_ids), vocab_size): row i scores the token that follows the first i + 1."""
        from .analysis.scoring import score

        tokens = self.starter.checked(token_ids)
        return score(self.engine, tokens, len(tokens))

    @property
    def graph(self) -> Graph:
        """What `forward` recorded, with a name for each node."""
        return self.engine.runner.graph

    def trace(self, prompt: Prompt) -> Trace:
        """Run the graph on a prompt one node at a time. Yields each node with its output."""
        from .analysis.tracing import Trace

        return Trace(self.engine.runner, self.prompt_tokens(prompt))

    def perplexity(
        self,
        text: str,
        context: int | None = None,
        chunks: int | None = None,
        against: Model | None = None,
        *,
        progress: Progress = no_progress,
    ) -> Perplexity:
        """Score a text in separate chunks of `context` tokens, and compare with a reference model."""
        from .analysis.perplexity import cut_into_windows, measure
        from .analysis.scoring import logit_rows

        longest = min(self.context, (against or self).context)
        context = whole_number("context", min(512, longest) if context is None else context, 3, longest)
        chunks = None if chunks is None else whole_number("chunks", chunks, 1)
        windows = cut_into_windows(self.tokenizer, text, context, chunks)
        if against and cut_into_windows(against.tokenizer, text, context, chunks) != windows:
            raise Error("the two models tokenise this text differently, so their predictions do not compare")
        for model, window in product([self, against or self], windows):
            model.starter.checked(window)
        reference = partial(logit_rows, against.engine) if against else None
        return measure(windows, partial(logit_rows, self.engine), reference, progress)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """The ids that generation starts from. Text gets BOS if the model expects it; ids never do."""
        return self.starter.prompt_tokens(prompt)

    def close(self) -> None:
        if self._starter:
            self.engine.close()
            for draft in self._drafts:
                draft.executor.close()
            self._starter, self._drafts = None, []
            del self.weights, self._cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
