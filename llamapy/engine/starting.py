"""From a prompt or messages, with their options, to a request that is in the engine's queue."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..chat.named_templates import LLAMA_2
from ..chat.options import CHAT_DEFAULTS, ChatOptions, chat_defaults
from ..chat.reply import ReplyForm
from ..chat.scanner import Scanner
from ..chat.special_tokens import SpecialTokens
from ..errors import Error, PromptTooLong
from ..formats import llama2c
from ..formats.checkpoint import Checkpoint
from ..sampling.grammar import answer_rule
from ..sampling.options import CONSTRAINTS, Options, checked_options
from ..sampling.sampler import Sampler
from ..tokenizer import TextStream
from ..tokenizer.base import checked_ids
from .loop import Engine
from .request import Generation, ScoredGeneration
from .stream import Stream

# A plain continuation starts sooner without these, so the methods that need them import them.
if TYPE_CHECKING:
    from ..chat.request import ChatRequest
    from ..chat.template import ChatTemplate
    from ..sampling.constraint import Constraint, GrammarVocabulary

type Prompt = str | Sequence[int]


class Starter:
    """Nothing is computed until one of the streams that it returns is read."""

    def __init__(self, engine: Engine, source: Checkpoint, context: int, speculate: bool) -> None:
        self.engine, self.speculate, self._context = engine, speculate, context
        self._tokenizer, self._metadata = source.tokenizer, source.metadata
        self._vocab_size = source.config.vocab_size
        self._stop_ids, self._suppressed = frozenset(source.ending_ids()), source.suppressed_ids()
        self._special = SpecialTokens(source.tokenizer, source.metadata.get("chat_template"), self._stop_ids)
        self._vocabularies: dict[tuple[frozenset[int], ...], GrammarVocabulary] = {}  # by stop ids and tags

    def continuation(self, prompt: Prompt, options: Options) -> Stream:
        form = ReplyForm(answer_rule(options), options["stop"])
        return self._start(self.prompt_tokens(prompt), options, form, form.grammar())

    def reply(self, messages: Any, options: ChatOptions) -> Stream:
        chat = self.chat(messages, options)
        form = chat.form(prompt := self.startable(chat.conversation.prompt()))
        return self._start(prompt, options, form, form.grammar(), chat, drop_turns=True)

    def replies(self, messages: Any, options: ChatOptions, seeds: Iterable[int | None]) -> Iterator[Stream]:
        """One for each seed. Messages that do not all fit are refused."""
        chat = self.chat(messages, options)
        form = chat.form(prompt := self.startable(chat.conversation.whole_prompt()))
        grammar = form.grammar()
        for seed in seeds:
            yield self._start(prompt, options | {"seed": seed}, form, grammar, chat)

    def _start(
        self,
        prompt: list[int],
        options: Options,
        form: ReplyForm,
        grammar: str | None,
        chat: ChatRequest | None = None,
        drop_turns: bool = False,
    ) -> Stream:
        tokenizer, constraint = self._tokenizer, None
        checked_ids(options["logit_bias"] or (), tokenizer.vocab_size)
        checked_ids(prompt if options["score_prompt"] else (), tokenizer.vocab_size)
        stop_ids, tags = self._stop_ids, frozenset[int]()
        if chat:
            stop_ids, spelled = self.template.stop_ids, tokenizer.control_pattern.findall(form.spelled)
            tags = frozenset(tokenizer.control_tokens[tag] for tag in spelled) - stop_ids
        if grammar:
            constraint = self._constraint(grammar, options, stop_ids, tags)
        elif options["ignore_eos"]:
            stop_ids = frozenset()
        sampler = Sampler(options, prompt, tokenizer.vocab_size, constraint, self._suppressed)
        before = [] if chat and not chat.continued else prompt  # a reply is decoded as the start of a text
        text = self.text_stream(before, options["skip_special_tokens"], tags)
        shorten = chat.conversation.shorten if chat and drop_turns else None
        kind = ScoredGeneration if options["score_prompt"] else Generation
        parts = sampler, text, Scanner(form.read)
        request = kind(prompt, options, *parts, stop_ids, self._context, shorten, self.speculate)
        return Stream(self.engine, request, chat, options["json_schema"])

    def _constraint(self, grammar: str, options: Options, *tokens: frozenset[int]) -> Constraint:
        from ..sampling.constraint import GrammarVocabulary

        if tokens not in self._vocabularies:
            self._vocabularies[tokens] = GrammarVocabulary(self._tokenizer, *tokens)
        given = (kind for name, kind in CONSTRAINTS.items() if options.get(name) is not None)
        return self._vocabularies[tokens].constraint(grammar, next(given, "JSON schema"))

    def text_stream(self, prompt: Sequence[int], skip_special: bool, tags: Container[int] = ()) -> TextStream:
        """Turns the tokens that follow a prompt into text."""
        return TextStream(self._tokenizer, prompt, partial(self._special.text, skip=skip_special, shown=tags))

    def chat(self, messages: Any, options: ChatOptions) -> ChatRequest:
        from ..chat.request import ChatRequest

        return ChatRequest(self.template, messages, options, self._context)

    def chat_options(self, given: Mapping[str, Any]) -> ChatOptions:
        return checked_options(given, CHAT_DEFAULTS | chat_defaults(self._metadata.get("generation_config")))

    @cached_property
    def template(self) -> ChatTemplate:
        from ..chat.template import ChatTemplate

        source = self._metadata.get("chat_template")
        if not (source or self._metadata.get("origin") == llama2c.ORIGIN):
            remedy = "give one with --chat-template, or continue a prompt with `llamapy run`"
            raise Error(f"this model has no chat template; {remedy}")
        return ChatTemplate(source or LLAMA_2, self._tokenizer, self._stop_ids)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self._tokenizer.far_exceeds(prompt, self._context):
                size = f"{len(prompt):,} characters"
                raise PromptTooLong(f"the prompt has {size}, but the context holds {self._context} tokens")
            prompt = self._tokenizer.encode(prompt, bos=self._tokenizer.adds_bos or not prompt)
        return self.startable(prompt)

    def startable(self, token_ids: Sequence[int]) -> list[int]:
        tokens = self.checked(token_ids)
        if not tokens:
            raise Error("the prompt has no tokens, and no BOS to start from; give a prompt")
        return tokens

    def checked(self, token_ids: Sequence[int]) -> list[int]:
        """Kernels check no bounds, so every token passes through here."""
        tokens = checked_ids(token_ids, self._vocab_size)
        if len(tokens) > self._context:
            size = f"{len(tokens)} tokens"
            raise PromptTooLong(f"the prompt has {size}, but the context holds {self._context}; shorten it")
        return tokens
