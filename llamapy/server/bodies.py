"""What a request may say. A field that is not listed is refused, so none is ignored by accident."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from ..chat.tools.offer import NO_PARAMETERS
from .refusals import Refusal

MAX_BODY_BYTES = 8 << 20  # a million tokens, as text or as ids
MAX_BRACKETS = 200_000  # in a body. Each may open a list or an object, and millions take seconds to make
MAX_CHOICES = 128  # `n`, times the number of prompts
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_ALTERNATIVES = 20
MAX_SALT_LENGTH = 1024  # characters
MAX_SCHEMA_LENGTH = 200_000  # characters
MAX_TEXT_LENGTH = 1 << 20  # characters to tokenise, or ids to turn back

_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Schema = dict[str, Any]


class Fields(BaseModel, extra="forbid", allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        if len(given) > 200:  # each unknown one would get a report
            raise ValueError("has far too many fields")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parse(cls, data: bytearray) -> Self:
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise Refusal(f"the body may have at most {MAX_BRACKETS:,} opening brackets and braces")
        try:
            return cls.model_validate(from_json(data.decode("utf-8-sig"), allow_inf_nan=False))
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = ".".join(map(str, error["loc"]))[:100]
            cause = "not supported" if error["type"] == "extra_forbidden" else error["msg"]
            cause = cause.removeprefix("Value error, ")
            raise Refusal(f"{param or 'the body'}: {cause}", param or None) from None
        except ValueError as error:
            raise Refusal(f"the body must be JSON in UTF-8: {error}") from None


def _checked_size(schema: Schema) -> Schema:
    if len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"a schema may have at most {MAX_SCHEMA_LENGTH:,} characters")
    return schema


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which changes no result


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    content: Schema = Field({}, alias="schema")
    strict: bool = True  # it always is

    _size = field_validator("content")(_checked_size)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the field `json_schema` go together")
        return self

    def to_schema(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(Fields):
    model: str = ""  # there is one model, and the reply names it
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, fail_fast=True)
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: Any = None

    # Beyond OpenAI's
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    ignore_eos: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)  # never None: clients share whole pages only

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self) -> dict[str, Any]:
        """The engine's options, as far as they were given."""
        names = {"temperature", "top_p", "top_k", "min_p", "logit_bias", "ignore_eos", "cache_salt"}
        names |= {"presence_penalty", "frequency_penalty", "repeat_penalty", "skip_special_tokens"}
        options = self.model_dump(include=names, exclude_none=True)
        if self.top_p == 0:  # here it keeps the likeliest token alone. To the engine it means "off"
            options["temperature"] = 0
        return options | {"stop": list(filter(None, self.stop))}


class CompletionBody(GenerationBody):
    prompt: Any = ""
    max_tokens: int = Field(16, ge=0)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ValueError("a `best_of` other than `n` is not supported")
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise ValueError(f"`n` times the number of prompts may be at most {MAX_CHOICES}")
        return self

    @field_validator("prompt")
    @classmethod
    def _is_text_or_a_list(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and prompt)):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        return prompt

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        return self.prompt if many else [self.prompt]


class Function(Fields):
    name: str = Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")
    description: str = ""
    parameters: Schema = NO_PARAMETERS
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: Schema) -> Schema:
        if schema.get("type", "object") != "object":
            raise ValueError("must be the schema of an object")
        return _checked_size(schema)


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Called(Fields, extra="ignore"):  # clients send a reply back with fields of their own
    name: str
    arguments: Any


class Call(Fields, extra="ignore"):
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Fields, extra="ignore"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # `checked_messages` knows the forms
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, Any]:
        """Templates know no developer."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if self.role == "assistant":
            message.setdefault("content", "")
        return message


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"  # `Offer` knows the forms
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    modalities: tuple[Literal["text"]] = ("text",)
    verbosity: Literal["medium"] = "medium"

    # Beyond OpenAI's
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    # These change no result
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        return self

    def options(self) -> dict[str, Any]:
        """As `Model.chat` takes them."""
        same = {"tools", "tool_choice", "parallel_tool_calls", "continue_final_message"}
        options, variables = self.sampling() | self.model_dump(include=same), self.chat_template_kwargs
        if effort := self.reasoning_effort:
            options["think"] = effort != "none"
            variables = {"reasoning_effort": _EFFORTS.get(effort, effort)} | variables
        return options | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "json_schema": self.response_format.to_schema(),
            "template_variables": variables,
        }


class TokenizeBody(Fields):
    """`prompt` is vLLM's name, and gets BOS by default. `content` is llama.cpp's, and does not."""

    model: str = ""
    prompt: str | None = Field(None, max_length=MAX_TEXT_LENGTH)
    content: str | None = Field(None, max_length=MAX_TEXT_LENGTH)
    bos: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (self.content is None):
            raise ValueError("must have either `prompt` or `content`")
        return self


class DetokenizeBody(Fields):
    model: str = ""
    tokens: list[int] = Field(max_length=MAX_TEXT_LENGTH, fail_fast=True)
