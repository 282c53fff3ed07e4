"""`/v1/chat/completions`: the assistant's next message, which may call tools."""

import secrets
import string
from collections.abc import Iterator
from typing import Any

from ..api import Model
from ..chat.special_tokens import Thinking
from ..chat.tools.grammar import reply_grammar
from ..chat.tools.reader import CallPart, CallReader
from ..chat.tools.style import CallStyle
from ..engine.stream import Stream
from .answer import MIN_LOGPROB, Answer, Json, token_label
from .bodies import ChatBody, Function
from .job import Update
from .refusals import Refusal


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: Model, name: str, body: ChatBody) -> None:
        super().__init__(model, name, body, 1, body.top_logprobs if body.logprobs else None)
        self._body = body
        self._readers: list[CallReader] = []  # one for each choice, if tools may be called

    def streams(self) -> Iterator[Stream]:
        body, model = self._body, self._model
        options, variables = body.sampling(), dict(body.chat_template_kwargs)
        options["max_tokens"] = body.max_completion_tokens or body.max_tokens
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        schema, functions = body.response_format.to_schema(), self._callable()
        required = body.tool_choice.mode == "required"

        has_calls = any(message.tool_calls or message.role == "tool" for message in body.messages)
        style = self._call_style() if functions or has_calls else None
        if style and functions:
            variables["tools"] = [_for_template(tool.function) for tool in body.tools]

        # OpenAI refuses what does not fit, and clients count on that to shorten a conversation their way.
        messages = [message.for_template() for message in body.messages]
        prompt = model.chat_tokens(messages, variables, drop_turns=False)
        if style and functions:
            thinking = None if required or schema is not None else Thinking.after(prompt, model.tokenizer)
            arguments = {
                one.name: {"type": "object"} | (one.parameters if required or one.strict else {})
                for one in functions
            }
            parallel = body.parallel_tool_calls and not body.tool_choice.single
            options["grammar"] = reply_grammar(style, arguments, required, parallel, schema, thinking)
            triggers = style.triggers(arguments)
            may_call = schema is None or required
            self._readers = [CallReader(triggers, may_call, thinking) for _ in range(body.n)]
        else:
            options["json_schema"] = schema
        for seed in self._seeds():
            yield model.stream_reply(prompt, seed=seed, **options)

    def _call_style(self) -> CallStyle:
        if style := CallStyle.of(self._model.chat_template, self._model.tokenizer):
            return style
        raise Refusal("this model's chat template has no tool calls, or none written as JSON", "tools")

    def _callable(self) -> list[Function]:
        choice, offered = self._body.tool_choice, {t.function.name: t.function for t in self._body.tools}
        if len(offered) < len(self._body.tools):
            raise Refusal("tools: two have the same name", "tools")
        names = list(offered) if choice.tools is None else [tool.function.name for tool in choice.tools]
        if missing := set(names) - offered.keys():
            raise Refusal(f"tool_choice: {min(missing)} is not among the `tools`", "tool_choice")
        if choice.mode == "required" and not names:
            raise Refusal("tool_choice: a call is required, but there are no `tools`", "tool_choice")
        return [] if choice.mode == "none" else [offered[name] for name in names]

    def openings(self) -> list[Json]:
        """Choices start in any order, but OpenAI's client must first meet them in theirs."""
        opening = {"delta": self._blank_message(), "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.size)]

    def _blank_message(self) -> Json:
        """One that has only calls keeps a null content."""
        return {"role": "assistant", "content": None if self._readers else "", "refusal": None}

    def _choice(self, update: Update) -> Json:
        content, parts, reason = update.text, list[CallPart](), update.done and update.done.finish_reason
        if self._readers:
            reader = self._readers[update.choice]
            content, parts = reader.add(update.text, last=bool(update.done))
            if reason == "stop" and reader.complete:
                reason = "tool_calls"

        message = {} if self.streaming else self._blank_message()
        if content or (update.done and self._readers and not reader.count):
            message["content"] = content
        if parts:
            message["tool_calls"] = list(map(self._call, parts))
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

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self.streaming else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        # Mistral's template accepts only ids of nine letters and digits.
        identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": identity, "type": "function", "function": function}

    def _logprob(self, token: int, logprob: float) -> Json:
        tokenizer = self._model.tokenizer
        data = list(tokenizer.piece(token)) or None
        return {"token": token_label(tokenizer, token), "logprob": max(logprob, MIN_LOGPROB), "bytes": data}


def _for_template(function: Function) -> dict[str, Any]:
    return {"type": "function", "function": function.model_dump(exclude={"strict"})}
