"""`model.cache`: decoding batches and editing sequences by hand, as programs do with llama.cpp."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..chat.conversation import checked_messages
from ..errors import CacheFull, Error, FileChanged, whole_number
from ..formats import session
from ..formats.diagnose import about
from ..formats.locate import PathLike
from ..kv_cache import NO_PAGE, PAGE, UNLIMITED, Chunk, Sequence
from ..tokenizer.base import checked_ids
from .loop import Engine


class Entry(NamedTuple):
    token: int
    position: int
    sequence: int = 0
    wants_logits: bool = False


class SequenceEditor:
    """Numbered sequences, which keep their pages until removed. A call that fails changes nothing."""

    def __init__(self, engine: Engine, context: int) -> None:
        self._engine, self._runner, self._cache, self._context = engine, engine.runner, engine.cache, context
        self._memories = engine.runner.executor.kv_memories  # one for each group of layers
        self._sequences: dict[int, Sequence] = {}

    def decode(self, batch: Iterable[tuple[int, int, int, bool]]) -> np.ndarray:
        """Append each entry to its sequence. Returns (entries that want logits, vocab_size), in order."""
        try:
            entries = [Entry(*entry) for entry in batch]
        except TypeError:
            raise Error("a batch is a list of (token, position, sequence, wants_logits)") from None
        tokens = checked_ids([entry.token for entry in entries], self._runner.config.vocab_size)
        with self._locked():
            rows_of: dict[int, list[int]] = {}
            for row, entry in enumerate(entries):
                rows_of.setdefault(_number(entry.sequence), []).append(row)
            sequences = {number: self._get(number) for number in rows_of}
            chunks = [self._chunk(n, sequences[n], [entries[row] for row in rows_of[n]]) for n in rows_of]
            for sequence in sequences.values():
                self._catch_up(sequence)
            self._check_room(chunks)

            wanted = [row for rows in rows_of.values() for row in rows if entries[row].wants_logits]
            logits = np.empty((len(wanted), self._runner.config.vocab_size), np.float32)
            try:
                for chunk, rows in zip(chunks, rows_of.values(), strict=True):
                    chunk.sequence.tokens += [tokens[row] for row in rows]
                    chunk.sequence.positions.extend(int(entries[row].position) for row in rows)
                    with self._cache:
                        self._cache.reserve(chunk.sequence, chunk.stop)
                self._compute(chunks, logits, np.argsort(np.argsort(wanted)))
            except BaseException:
                for chunk in chunks:
                    self._truncate(chunk.sequence, chunk.start)
                raise
            self._sequences |= sequences
            return logits

    def assign(self, sequence: int, tokens: Iterable[int]) -> None:
        """Replace a sequence with tokens from position 0 on, computing only what no cached prefix covers."""
        ids = checked_ids(tokens, self._runner.config.vocab_size)
        if len(ids) > self._context:
            raise Error(f"these are {len(ids)} tokens, but the context holds {self._context}")
        with self._locked(), self._replacing(sequence, Sequence(ids, positions=list(range(len(ids))))) as new:
            self._catch_up(new)

    def tokens(self, sequence: int) -> list[int]:
        with self._locked():
            return list(self._get(sequence).tokens)

    def positions(self, sequence: int) -> list[int]:
        with self._locked():
            return list(self._get(sequence).positions)

    def sequences(self) -> list[int]:
        with self._locked():
            return sorted(number for number, sequence in self._sequences.items() if sequence.tokens)

    @property
    def free_pages(self) -> int:
        """Of 32 tokens each. Those that are kept only for reuse count as free."""
        with self._locked():
            return min(group.available for group in self._cache.groups)

    @property
    def used_pages(self) -> int:
        with self._locked():
            return max(group.limit - group.available for group in self._cache.groups)

    def remove(self, sequence: int, start: int = 0, stop: int | None = None) -> None:
        """Positions `start` to `stop`. Later tokens keep theirs."""
        with self._locked():
            held = self._get(sequence)
            first, last = _slots(held, start, stop)
            if last == len(held.tokens):
                self._truncate(held, first)
            elif first < last:
                self._rewrite(held, first, last, held.positions[last:])
            if not held.tokens:
                self._sequences.pop(sequence, None)

    def shift(self, sequence: int, delta: int, start: int = 0, stop: int | None = None) -> None:
        """Add `delta` to the positions from `start` to `stop`."""
        with self._locked():
            held, delta = self._get(sequence), whole_number("delta", delta, -self._context, self._context)
            (first, last), positions = _slots(held, start, stop), held.positions
            if first == last or not delta:
                return
            before = positions[first - 1] if first else -1
            after = positions[last] if last < len(positions) else self._context
            if not before < positions[first] + delta <= positions[last - 1] + delta < after:
                raise Error(f"a shift of {delta} leaves the free positions, {before + 1} to {after - 1}")
            self._rewrite(held, first, first, [p + delta for p in positions[first:last]] + positions[last:])

    def copy(self, source: int, target: int) -> None:
        """Replace `target`. The two share their pages until one of them writes."""
        with self._locked():
            held = self._get(source)
            twin = Sequence(list(held.tokens), positions=list(held.positions), edited=held.edited)
            with self._replacing(target, twin), self._cache:
                tables = (held.tables[group.number].pages for group in self._cache.groups)
                self._cache.adopt(twin, held.computed, *tables)

    def keep(self, sequence: int) -> None:
        """Remove all others."""
        with self._locked():
            for number in self._sequences.keys() - {_number(sequence)}:
                self._truncate(self._sequences.pop(number), 0)

    def close(self) -> None:
        """Remove all sequences. Their pages can still be found as prefixes."""
        for number in list(self._sequences):
            self.remove(number)

    def clear(self) -> None:
        """Remove all sequences, and forget all prefixes."""
        with self._locked(), self._cache:
            self._sequences.clear()
            self._cache.reset()

    def save(self, sequence: int, path: PathLike, messages: Any = None) -> None:
        messages = None if messages is None else checked_messages(messages)
        with self._locked():
            held = self._get(sequence)
            self._catch_up(held)
            firsts, stop = (
                [held.tables[x.number].dropped * PAGE for x in self._cache.groups],
                len(held.tokens),
            )
            edited = None if held.edited == UNLIMITED else held.edited
            model = self._runner.fingerprint
            header = session.Header(model, held.tokens, held.positions, firsts[0], edited, messages)
            slots = (
                memory.read(held, at, min(at + PAGE, stop))
                for memory, first in zip(self._memories, firsts, strict=True)
                for at in range(first, stop, PAGE)
            )
            session.write(Path(path).expanduser(), header, slots, self._runner.has_fingerprint)

    def load(self, sequence: int, path: PathLike) -> list[Any] | None:
        """Replace a sequence with a saved one. Returns the messages that were saved with it."""
        path, cache = Path(path).expanduser(), self._cache
        header, data, file = session.read(path, self._runner.has_fingerprint)
        stop = len(header.tokens)
        behind = [group.first_visible_page(stop) for group in cache.groups]
        dropped = [header.first // PAGE, *behind[1:]]
        with about(path):
            tokens = checked_ids(header.tokens, self._runner.config.vocab_size)
            messages = None if header.messages is None else checked_messages(header.messages)
            sizes = [(stop - n * PAGE) * x.slot_bytes for x, n in zip(self._memories, dropped, strict=True)]
            if len(data) != sum(sizes) or header.first % PAGE or dropped[0] > behind[0]:
                raise Error("the session's header does not fit its data")
            if (needed := max(header.positions, default=0) + 1) > self._context:
                raise Error(f"the session needs a context of {needed} tokens, but this holds {self._context}")
        edited = UNLIMITED if header.edited is None else header.edited
        with (
            self._locked(),
            self._replacing(sequence, Sequence(tokens, positions=header.positions, edited=edited)) as new,
        ):
            with cache:
                cache.adopt(new, 0, *([NO_PAGE] * count for count in dropped))
            self._check_room([Chunk(new, 0, stop)])
            parts = zip(self._memories, np.split(data, np.cumsum(sizes[:-1], dtype=int)), strict=True)
            self._write(new, stop, [part.view(x.dtype).reshape(-1, *x.slot_shape) for x, part in parts])
            try:
                file.check()
            except FileChanged:
                with cache:
                    cache.release(new, reusable=False)
                raise
        return messages

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._engine.lock:
            with self._cache:
                self._engine.scheduler.retire()
            yield

    def _get(self, number: int) -> Sequence:
        return self._sequences.get(_number(number)) or Sequence()

    @contextmanager
    def _replacing(self, number: int, sequence: Sequence) -> Iterator[Sequence]:
        """The old one stays until the new one is ready."""
        loser, old = sequence, self._get(number)
        try:
            yield sequence
            self._sequences[number], loser = sequence, old
        finally:
            self._truncate(loser, 0)

    def _chunk(self, number: int, sequence: Sequence, entries: list[Entry]) -> Chunk:
        start, following = len(sequence.tokens), (sequence.positions or [-1])[-1] + 1
        for position, entry in enumerate(entries, following):
            if entry.position != position:
                raise Error(f"sequence {number} goes on at position {position}, not {entry.position!r:.60}")
            if position >= self._context:
                raise Error(
                    f"position {position} is outside the context of {self._context}; remove and shift"
                )
        wanted = [slot for slot, entry in enumerate(entries, start) if entry.wants_logits]
        return Chunk(sequence, start, start + len(entries), wanted)

    def _check_room(self, chunks: list[Chunk]) -> None:
        needed, free = self._cache.tightest(chunks)
        if needed > free:
            raise CacheFull(f"the KV cache is full: this takes {needed} more pages, and {free} are free")

    def _compute(self, chunks: list[Chunk], logits: np.ndarray, rows: np.ndarray) -> None:
        """In micro-batches. The n-th wanted slot's logits go to row `rows[n]`."""
        slots = ((index, slot) for index, c in enumerate(chunks) for slot in range(c.start, c.stop))
        wanted = [set(chunk.wanted) for chunk in chunks]
        while micro_batch := list(islice(slots, self._runner.capacity)):
            parts = []
            for index, group in groupby(micro_batch, key=lambda pair: pair[0]):
                run = [slot for _, slot in group]
                sequence = chunks[index].sequence
                parts.append(Chunk(sequence, run[0], run[-1] + 1, sorted(wanted[index] & {*run})))
            result = self._runner.forward(parts)
            logits[rows[: len(result)]], rows = result, rows[len(result) :]
            with self._cache:
                for part in parts:
                    self._cache.advance(part.sequence, part.stop)

    def _catch_up(self, sequence: Sequence) -> None:
        """Compute the tokens that have no keys and values, and drop the pages behind a sliding window."""
        with self._cache:
            try:
                self._runner.prefill(sequence)
            except CacheFull:
                self._cache.release(sequence)
                raise
            self._cache.slide(sequence)

    def _truncate(self, sequence: Sequence, length: int) -> None:
        with self._cache:
            self._cache.rewind(sequence, length)
            del sequence.tokens[length:], sequence.positions[length:]
            if length <= sequence.edited:
                sequence.edited = UNLIMITED

    def _rewrite(self, sequence: Sequence, target: int, source: int, positions: list[int]) -> None:
        """Move the slots from `source` on to `target`, and give them new positions."""
        cache, tokens = self._cache, sequence.tokens[source:]
        stop, slots = target + len(tokens), []
        if sequence.computed == len(sequence.tokens) and cache.can_resume_at(sequence, target):
            self._check_room([Chunk(sequence, target, stop)])
            deltas, layers = np.subtract(positions, sequence.positions[source:]), self._runner.weights.layers
            for group, memory in zip(cache.groups, self._memories, strict=True):
                slots.append(memory.read(sequence, source, len(sequence.tokens)))
                frequencies = np.array([[layers[x.index].config.rope.frequencies()] for x in group.layers])
                for first in range(0, len(tokens), PAGE):
                    keys = slots[-1][first : first + PAGE, :, 0]
                    keys[...] = _turned(keys, deltas[first : first + PAGE], frequencies)
        with cache:
            cache.rewind(sequence, target)
            sequence.tokens[target:], sequence.positions[target:] = tokens, positions
            sequence.edited = min(sequence.edited, target)
            if slots:  # otherwise the next `decode` computes them again
                self._write(sequence, stop, slots)

    def _write(self, sequence: Sequence, stop: int, slots: list[np.ndarray]) -> None:
        """Append each group's keys and values, which end at `stop` and for which there is room."""
        with self._cache:
            self._cache.sequences.add(sequence)
            for group, memory, own in zip(self._cache.groups, self._memories, slots, strict=True):
                group.reserve(sequence, stop - len(own), stop)
                memory.write(sequence, stop - len(own), own)
            self._cache.advance(sequence, stop)


def _number(sequence: int) -> int:
    return whole_number("the sequence", sequence, 0)


def _slots(sequence: Sequence, start: int, stop: int | None) -> tuple[int, int]:
    start = whole_number("start", start, 0)
    stop = UNLIMITED if stop is None else whole_number("stop", stop, start)
    return bisect_left(sequence.positions, start), bisect_left(sequence.positions, stop)


def _turned(keys: np.ndarray, deltas: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Cached keys, (tokens, layers, heads, head_size), as if each stood `deltas[token]` positions later.

    A turn is a multiplication of complex numbers. The frequencies are (layers, 1, head_size / 2).
    """
    pairs = np.ascontiguousarray(keys, np.float32).view(np.complex64)
    turns = np.exp(1j * deltas[:, None, None, None] * frequencies).astype(np.complex64)
    new = (pairs * turns).view(np.float32)
    return np.where(abs(new) <= np.finfo(keys.dtype).max, new, np.nan)  # as attention marks an overflow
