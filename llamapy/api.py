"""What programs call: `load`, and the `Model` that it returns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import product
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import numpy as np

from .chat.conversation import Conversation, Message, chat_defaults, checked_messages
from .chat.special_tokens import SpecialTokens
from .chat.template import LLAMA_2, ChatTemplate
from .convert.dtypes import converted
from .convert.memory import load_tensors
from .engine.drafters import ModelDrafter, NewDrafter, PromptLookup
from .engine.editing import SequenceEditor
from .engine.loop import Engine
from .engine.request import Generation, ScoredGeneration
from .engine.runner import ModelRunner
from .engine.stream import Completion, Stream
from .errors import Error, PromptTooLong, whole_number
from .formats import llama2c
from .formats.locate import PathLike
from .graph import Graph
from .loading.plan import LoadPlan, plan_load
from .loading.resources import SMALL_MODEL_BYTES
from .progress import Progress, no_progress
from .sampling.options import OPTION_NAMES, Options
from .sampling.sampler import Sampler
from .sampling.schema import Schemas, json_rule
from .system.inputs import Inputs
from .tokenizer import TextStream
from .tokenizer.base import checked_ids

if TYPE_CHECKING:  # generating does not need these, so the methods that do import them
    from .analysis.perplexity import Perplexity
    from .analysis.tracing import Trace

type Prompt = str | Sequence[int]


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
    progress: Progress = no_progress,
) -> Model:
    """Open a `.bin`, GGUF or PyTorch file, a Hugging Face or Meta folder, or a hub id."""
    sizes = {"threads": threads, "context": context, "quantize": quantize, "cache_memory": cache_memory}
    with Inputs() as inputs:
        plan = plan_load(source, tokenizer, draft, device, gpu_layers, progress, speculate=speculate, **sizes)
    model = Model(plan, progress)
    inputs.check_unchanged()
    return model


class Model:
    """A loaded model. Threads may share it, and their requests then run in one batch."""

    def __init__(self, plan: LoadPlan, progress: Progress = no_progress) -> None:
        # Converting checks the files, so a damaged one shows before any weight is read.
        source, *drafts = sources = [converted(model.source, model.formats) for model in plan.models]
        self.config, self.tokenizer, self.metadata = source.config, source.tokenizer, source.metadata
        self.context, self.threads, self.gpu_layers = plan.context, plan.threads, plan.gpu_layers
        self.bytes_per_token = plan.models[0].bytes_per_token  # of the weights, that a step reads
        self.speculate = plan.speculate  # for the requests that start from now on
        self._stop_ids, self._suppressed = frozenset(source.ending_ids()), source.suppressed_ids()
        self._special = SpecialTokens(self.tokenizer, self.metadata.get("chat_template"), self._stop_ids)
        runner, *self._drafts = (
            ModelRunner(one, load_tensors(one.tensors, progress), cache, placement)
            for one, cache, placement in zip(sources, plan.caches, plan.placements, strict=True)
        )
        self.weights = runner.weights

        new_drafter: NewDrafter | None = None
        if drafts:
            shared_ids = min(one.tokenizer.vocab_size for one in sources)
            new_drafter = partial(ModelDrafter, self._drafts[0], shared_ids)
        elif plan.models[0].weight_bytes >= SMALL_MODEL_BYTES:
            new_drafter = lambda _: PromptLookup()  # noqa: E731
        self._engine: Engine | None = Engine(runner, new_drafter)
        self._cache = SequenceEditor(self._engine, self.context)
        self._schemas: dict[frozenset[int], Schemas] = {}  # by the tokens that end a reply

    @overload
    def generate(self, prompt: Prompt, *arguments: Any, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[Prompt], *arguments: Any, **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, *arguments: Any, **options: Any) -> Any:
        """Continue a prompt, or a list of prompts as one batch. The options are the fields of `Options`."""
        many = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Number))
        checked = Options(*arguments, **options)  # once, since an iterator can be read only once
        prompts = prompt if many else [prompt]
        done = _complete(lambda one: self._start(self.prompt_tokens(one), checked), prompts)
        return done if many else done[0]

    def stream(self, prompt: Prompt, *arguments: Any, **options: Any) -> Stream:
        """The continuation, in strings that join to `generate`'s text."""
        return self._start(self.prompt_tokens(prompt), Options(*arguments, **options))

    def _start(
        self,
        prompt: list[int],
        options: Options,
        reply: bool = False,
        chat: Conversation | None = None,
        grammar: str | None = None,
    ) -> Stream:
        """Hand the engine a request. Nothing is computed until a stream is read."""
        engine, count, constraint = self.engine, self.tokenizer.vocab_size, None
        stop_ids = self._stop_ids | self.chat_template.end_of_turn if reply else self._stop_ids
        checked_ids(options.logit_bias or (), count)
        checked_ids(prompt if options.score_prompt else (), count)
        if options.json_schema is not None:
            grammar = "start: " + json_rule(options.json_schema)
        if grammar:
            if stop_ids not in self._schemas:
                self._schemas[stop_ids] = Schemas(self.tokenizer, stop_ids)
            constraint = self._schemas[stop_ids].constraint(grammar)
        elif options.ignore_eos:
            stop_ids = frozenset()
        sampler = Sampler(options, prompt, count, constraint, self._suppressed)
        before = [] if reply else prompt  # a reply is decoded as the start of a text
        text = self.text_stream(before, options.stop, options.skip_special_tokens)
        shorten = chat.shorten if chat else None
        kind = ScoredGeneration if options.score_prompt else Generation
        request = kind(prompt, options, sampler, text, stop_ids, self.context, shorten, self.speculate)
        return Stream(engine, request, chat)

    @overload
    def chat(self, messages: Sequence[Message], *arguments: Any, **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: list[list[Message]], *arguments: Any, **options: Any) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        *arguments: Any,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The assistant's next message, or that of each conversation in a list."""
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        start = partial(self._start_chat, template_variables, self._chat_options(*arguments, **options))
        done = _complete(start, messages if many else [messages])
        return done if many else done[0]

    def stream_chat(
        self,
        messages: Sequence[Message],
        *arguments: Any,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        return self._start_chat(template_variables, self._chat_options(*arguments, **options), messages)

    def _start_chat(
        self, variables: Mapping[str, Any] | None, options: Options, messages: Sequence[Message]
    ) -> Stream:
        conversation = self._conversation(messages, variables)
        return self._start(self._startable(conversation.prompt()), options, reply=True, chat=conversation)

    def chat_tokens(
        self,
        messages: Sequence[Message],
        template_variables: Mapping[str, Any] | None = None,
        *,
        drop_turns: bool = True,
    ) -> list[int]:
        """The ids that `chat` starts from."""
        conversation = self._conversation(messages, template_variables)
        return conversation.prompt() if drop_turns else conversation.whole_prompt()

    def stream_reply(self, prompt: Sequence[int], grammar: str | None = None, **options: Any) -> Stream:
        """`stream_chat` for the ids of `chat_tokens`, so it drops no turns. The grammar is in Lark."""
        tokens = self._startable(prompt)
        return self._start(tokens, self._chat_options(**options), reply=True, grammar=grammar)

    def text_stream(
        self, prompt: Sequence[int], stop: Sequence[str], skip_special_tokens: bool
    ) -> TextStream:
        """Turns the tokens that follow a prompt into text."""
        return TextStream(self.tokenizer, prompt, stop, partial(self._special.text, skip=skip_special_tokens))

    def _chat_options(self, *arguments: Any, **options: Any) -> Options:
        defaults = chat_defaults(self.metadata.get("generation_config"))
        unset = {name: defaults[name] for name in OPTION_NAMES[len(arguments) :] if name in defaults}
        return Options(*arguments, **unset | options)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        source = self.metadata.get("chat_template")
        if not (source or self.metadata.get("origin") == llama2c.ORIGIN):
            raise Error("this model has no chat template; `llamapy run` and `generate` continue a prompt")
        return ChatTemplate(source or LLAMA_2, self.tokenizer)

    @property
    def engine(self) -> Engine:
        """For a front end, such as the server, that runs the steps itself."""
        if not self._engine:
            raise Error("the model is closed")
        return self._engine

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

        tokens = self._checked(token_ids)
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
            model._checked(window)
        reference = partial(logit_rows, against.engine) if against else None
        return measure(windows, partial(logit_rows, self.engine), reference, progress)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """The ids that generation starts from. Text gets BOS if the model expects it; ids never do."""
        if isinstance(prompt, str):
            if self.tokenizer.far_exceeds(prompt, self.context):
                size = f"{len(prompt):,} characters"
                raise PromptTooLong(f"the prompt has {size}, but the context holds {self.context} tokens")
            prompt = self.tokenizer.encode(prompt, bos=self.tokenizer.adds_bos or not prompt)
        return self._startable(prompt)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            for draft in self._drafts:
                draft.executor.close()
            self._engine, self._drafts = None, []
            del self.weights, self._cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _conversation(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> Conversation:
        if not isinstance(variables, Mapping | None):
            raise Error("template_variables must map names to values")
        encode = partial(self.chat_template.encode, variables=variables or {}, limit=self.context)
        return Conversation(checked_messages(messages), encode, self.context)

    def _startable(self, token_ids: Sequence[int]) -> list[int]:
        tokens = self._checked(token_ids)
        if not tokens:
            raise Error("the prompt has no tokens, and no BOS to start from; give a prompt")
        return tokens

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        """Kernels check no bounds, so every token passes through here."""
        tokens = checked_ids(token_ids, self.config.vocab_size)
        if len(tokens) > self.context:
            size = f"{len(tokens)} tokens"
            raise PromptTooLong(f"the prompt has {size}, but the context holds {self.context}; shorten it")
        return tokens


def _complete(start: Callable[[Any], Stream], prompts: Sequence[Any]) -> list[Completion]:
    """Start every prompt before reading any, so that they share batches. An error cancels the rest."""
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(start(prompt))) for prompt in prompts]
        for number, stream in enumerate(streams):
            stream.postpone(number)
        return [stream.result() for stream in streams]
