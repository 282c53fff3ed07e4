"""`/v1/chat/completions`: the assistant's next message, which may call tools."""

from collections.abc import Iterator

from ..api import Model
from ..chat.scanner import Event
from ..engine.stream import Stream
from .answer import MIN_LOGPROB, Answer, Json, token_label
from .bodies import ChatBody
from .job import Update


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: Model, name: str, body: ChatBody) -> None:
        super().__init__(model, name, body, 1, body.top_logprobs if body.logprobs else None)
        self._body, self._may_call = body, bool(body.tools) and body.tool_choice != "none"
        self._calls_begun = [0] * body.n  # in each choice

    def streams(self) -> Iterator[Stream]:
        starter, messages = self._model.starter, [message.for_template() for message in self._body.messages]
        # OpenAI refuses what does not fit, and clients count on that to shorten a conversation their way.
        yield from starter.replies(messages, starter.chat_options(self._body.options()), self._seeds())

    def openings(self) -> list[Json]:
        """Choices start in any order, but OpenAI's client must first meet them in theirs."""
        opening = {"delta": self._blank_message(), "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.size)]

    def _blank_message(self) -> Json:
        """One that has only calls keeps a null content."""
        return {"role": "assistant", "content": None if self._may_call else "", "refusal": None}

    def _choice(self, update: Update) -> Json:
        message = {} if self.streaming else self._blank_message()
        reason = update.done and update.done.finish_reason
        for event in update.events:
            if event.kind in ("text", "reasoning"):
                message["content" if event.kind == "text" else "reasoning_content"] = event.text
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), event, update.choice)
        if update.done and self._may_call and not self._calls_begun[update.choice]:
            message["content"] = message.get("content") or ""
        logprobs = None
        if self._body.logprobs:
            entries = [
                self._logprob(one.token, one.logprob)
                | {"top_logprobs": [self._logprob(*top) for top in one.top.items()]}
                for one in update.logprobs
            ]
            logprobs = {"content": entries, "refusal": None}
        key = "delta" if self.streaming else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _add_to_calls(self, calls: list[Json], event: Event, choice: int) -> None:
        self._calls_begun[choice] += event.kind == "call"
        index = {"index": self._calls_begun[choice] - 1} if self.streaming else {}
        if event.kind == "call":
            calls.append(
                index
                | {"id": event.id, "type": "function", "function": {"name": event.text, "arguments": ""}}
            )
        elif calls:
            calls[-1]["function"]["arguments"] = event.text
        else:  # more of a call that an earlier chunk began
            calls.append(index | {"function": {"arguments": event.text}})

    def _logprob(self, token: int, logprob: float) -> Json:
        tokenizer = self._model.tokenizer
        data = list(tokenizer.piece(token)) or None
        return {"token": token_label(tokenizer, token), "logprob": max(logprob, MIN_LOGPROB), "bytes": data}
