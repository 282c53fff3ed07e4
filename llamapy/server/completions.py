"""`/v1/completions`: continuing prompts, and scoring them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..api import Model
from ..engine.stream import Stream
from ..sampling.logprobs import Logprob
from ..tokenizer import TextStream
from .answer import MIN_LOGPROB, Answer, Json, token_label
from .bodies import CompletionBody
from .job import MAX_LOGPROBS, Update, too_many_logprobs

DEFAULTS: Json = {"temperature": 1.0, "top_p": 1.0}  # OpenAI's


@dataclass
class _Prompt:
    text: str
    tokens: list[int]


class TextAnswer(Answer):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, model: Model, name: str, body: CompletionBody) -> None:
        super().__init__(model, name, body, len(body.prompts), body.logprobs)
        self._body, self._prompts = body, list[_Prompt]()
        self._begun: set[int] = set()  # choices
        self._positions: dict[int, _Position] = {}  # theirs, if log-probabilities are wanted

    def streams(self) -> Iterator[Stream]:
        body, model = self._body, self._model
        shown = body.echo or body.logprobs is not None
        for given in body.prompts:
            tokens = model.prompt_tokens(given)
            text = given if isinstance(given, str) else model.tokenizer.decode(tokens) if shown else ""
            self._prompts.append(_Prompt(text, tokens))
        echoed = body.echo * body.n * sum(len(prompt.tokens) - 1 for prompt in self._prompts)
        if echoed * self.logprobs_per_token > MAX_LOGPROBS:
            raise too_many_logprobs()
        options = DEFAULTS | body.sampling()
        options |= {"max_tokens": body.max_tokens, "json_schema": body.response_format.to_schema()}
        options |= {"logprobs": body.logprobs, "score_prompt": body.echo and body.logprobs is not None}
        for prompt in self._prompts:
            for seed in self._seeds():
                yield model.stream(prompt.tokens, seed=seed, **options)

    def _choice(self, update: Update) -> Json:
        prompt = self._prompts[update.choice // self._n]
        echo = self._body.echo and update.choice not in self._begun
        self._begun.add(update.choice)
        return {
            "text": prompt.text * echo + "".join(event.text for event in update.events),
            "logprobs": None if self._body.logprobs is None else self._logprobs(update, prompt, echo),
            "finish_reason": update.done and update.done.finish_reason,
        }

    def _logprobs(self, update: Update, prompt: _Prompt, echo: bool) -> Json:
        tokenizer = self._model.tokenizer
        if update.choice not in self._positions:
            text = self._model.starter.text_stream(prompt.tokens, self._body.skip_special_tokens)
            self._positions[update.choice] = _Position(text, len(prompt.text))
        # Nothing predicts a prompt's first token. Clients expect nulls in its place.
        entries: list[Logprob | None] = [None, *update.prompt_logprobs] if echo else []
        entries += update.logprobs
        offsets = self._prompt_offsets(prompt) if echo else []
        offsets += [self._positions[update.choice].advance(entry.token) for entry in update.logprobs]
        return {
            "tokens": [token_label(tokenizer, one.token if one else prompt.tokens[0]) for one in entries],
            "token_logprobs": [one and max(one.logprob, MIN_LOGPROB) for one in entries],
            "top_logprobs": [one and self._alternatives(one) for one in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """The chosen token is always among them. Of two with one label, the likelier stays."""
        labelled: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            labelled.setdefault(token_label(self._model.tokenizer, token), max(logprob, MIN_LOGPROB))
        return labelled

    def _prompt_offsets(self, prompt: _Prompt) -> list[int]:
        tokenizer, offsets = self._model.tokenizer, []
        position = _Position(TextStream(tokenizer, []), 0)
        for token in prompt.tokens:
            offsets.append(min(position.advance(token), len(prompt.text)))
            # A control token takes room where it was typed, and an added BOS takes none.
            spelling = tokenizer.spelling(token)
            if not tokenizer.piece(token) and prompt.text.startswith(spelling, position.offset):
                position.offset += len(spelling)
        return offsets


@dataclass
class _Position:
    """In the prompt and its continuation together, in characters."""

    text: TextStream
    offset: int

    def advance(self, token: int) -> int:
        """Returns where the token starts."""
        start = self.offset
        self.offset += len(self.text.add(token))
        return start
