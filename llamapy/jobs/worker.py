"""From rows to records, with one model."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from xxhash import xxh3_128_hexdigest

from ..api import Model
from ..engine.stream import Stream
from ..errors import Error
from .rows import CHAT_FIELDS, Row, check_fields

LOOKAHEAD = 256  # rows under way: enough to keep the batch full while a long one holds up the output

type Record = dict[str, Any]


class Worker:
    def __init__(self, model: Model, defaults: dict[str, Any]) -> None:
        self._model, self._defaults = model, defaults
        self._prompt_defaults = {name: value for name, value in defaults.items() if name not in CHAT_FIELDS}
        # A bad default is one error, and not one for each row.
        model.stream([0], **self._prompt_defaults).close()

    def identity(self) -> str:
        """All about the model that a record depends on."""
        model = self._model
        metadata = {key: value for key, value in model.metadata.items() if key != "general"}  # only labels
        facts = [model.fingerprint, xxh3_128_hexdigest(model.tokenizer.data), model.context, metadata]
        if model.engine.cache.layers[0].quantized:
            facts.append("q8_0 cache")
        return xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())

    def records(self, rows: Iterable[Row]) -> Iterator[Record]:
        """One for each row, in their order."""
        started: deque[tuple[Record, Stream | None]] = deque()
        for row in rows:
            started.append(self._start(row))
            if len(started) >= LOOKAHEAD:
                yield _finish(*started.popleft())
        while started:
            yield _finish(*started.popleft())

    def _start(self, row: Row) -> tuple[Record, Stream | None]:
        record: Record = {"id": row.line, "line": row.line}
        try:
            fields = row.fields()
            record["id"] = _valid_json(fields.pop("id", row.line))
            check_fields(fields)
            if "prompt" in fields:
                return record, self._model.stream(**self._prompt_defaults | fields)
            return record, self._model.stream_chat(**self._defaults | fields)
        except Error as error:
            return _failed(record, error), None


def _finish(record: Record, stream: Stream | None) -> Record:
    if stream is None:
        return record
    try:
        done = stream.result()
    except Error as error:
        return _failed(record, error)
    record |= {"text": done.text, "finish_reason": done.finish_reason}
    record |= {"prompt_tokens": done.prompt_tokens, "completion_tokens": len(done.tokens)}
    if done.reasoning:
        record["reasoning"] = done.reasoning
    if done.tool_calls:
        record["tool_calls"] = list(map(asdict, done.tool_calls))
    if done.dropped_messages:
        record["dropped_messages"] = done.dropped_messages
    for name in "logprobs", "prompt_logprobs":
        if (entries := getattr(done, name)) is not None:
            record[name] = list(map(asdict, entries))
    return record


def _failed(record: Record, error: Error) -> Record:
    return record | {"error": f"line {record['line']}: {error}"}


def _valid_json(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise Error("the id must be plain JSON, without NaN or infinity") from None
    return value
