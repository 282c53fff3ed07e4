"""One request for a reply: its options, its prompt, and the form of what follows that."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Error
from ..sampling.grammar import answer_rule
from ..sampling.options import check_flag
from .conversation import Conversation, Message, checked_messages, with_plain_calls
from .options import ChatOptions
from .reply import ReplyForm
from .template import ChatTemplate, thinking_switch


class ChatRequest:
    def __init__(self, template: ChatTemplate, messages: Any, options: ChatOptions, context: int) -> None:
        self._template, self._options, self._context = template, options, context
        for name in "think", "parallel_tool_calls", "continue_final_message":
            check_flag(name, options.get(name))
        if not isinstance(given := options["template_variables"], Mapping | None):
            raise Error("template_variables must map names to values")
        switch = {} if options["think"] is None else thinking_switch(bool(options["think"]))
        self._variables = template.hidden({**(given or {}), **switch})
        messages = list(map(with_plain_calls, checked_messages(messages)))

        self.continued: Message | None = messages[-1] if options["continue_final_message"] else None
        if self.continued and not isinstance(self.continued.get("content"), str):
            raise Error("the last message has no text to continue")
        self._offer = self._dialect = None
        has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        tools, choice = options["tools"] or [], options["tool_choice"] or "auto"
        if tools or choice != "auto" or has_calls:
            from .tools.dialect import dialect_of  # slow to import
            from .tools.offer import Offer

            self._offer = Offer.of(tools, choice, options["parallel_tool_calls"])
            self._dialect = dialect_of(template) if self._offer or has_calls else None
        self.conversation = Conversation(messages, self._encode, context)

    def form(self, prompt: Sequence[int]) -> ReplyForm:
        template, options = self._template, self._options
        thinking = template.thinking_after(prompt, self._variables)
        tools = (self._dialect.syntax, self._offer) if self._dialect and self._offer else None
        stop = [*options["stop"], *template.stop_strings]
        has_begun = self.continued and self.continued["content"] and not thinking.is_open
        return ReplyForm(answer_rule(options), stop, None if has_begun else thinking, tools)

    def _encode(self, given: list[Message]) -> list[int] | None:
        template, variables = self._template, self._variables
        messages = template.hidden(given)
        if self._dialect:  # after hiding, since the calls that it writes have real control tokens
            messages, tools = self._dialect.adapted(
                messages, template.hidden(self._offer and self._offer.listed)
            )
            variables = variables | tools
        render = template.render_unfinished if self.continued else template.render
        text = render(messages, variables)
        for name, remedy in (
            ("tools", "give them as the option `tools`"),
            ("documents", "put them in a message"),
        ):
            # Or the model would answer without them, and no one know why.
            if self._variables.get(name) and template.try_render(messages, variables | {name: None}) == text:
                raise Error(f"this model's chat template ignores `{name}`; {remedy}")
        if self._skips_thinking(given[-1]):
            text = template.thinking_tags.skipped_after(text)
        return template.tokens(text, self._context)

    def _skips_thinking(self, last: Message) -> bool:
        """Where the template would not see to that."""
        template, think = self._template, self._options["think"]
        if think or self.continued:
            return False
        if think is not None:
            return template.always_thinks
        after_result = last["role"] == "tool" and self._dialect and self._dialect.answers_at_once
        return bool(after_result) and template.thinking_tags.opening in template.source
