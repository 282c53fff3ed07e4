"""`model.cache`, against plain lists and against computing afresh."""

import random

import numpy as np
import pytest
import torch
import transformers
from support import FAMILIES, build_hf_model, check_pages, load_with_pages, random_tokens, record_steps

import llamapy
from llamapy import CacheFull, Entry, Error


def entries(tokens, sequence=0, start=0):
    return [Entry(token, position, sequence, True) for position, token in enumerate(tokens, start)]


class Lists:
    """What the cache should hold: (token, position) pairs, and how many of them no edit has touched."""

    def __init__(self, model, rng, file):
        self.model, self.cache, self.rng, self.file = model, model.cache, rng, file
        self.cells, self.edited = {n: [] for n in range(4)}, dict.fromkeys(range(4), 10**9)
        self.logits = []  # (cells, edited, logits of the last cell)

    def decode(self, n):
        new = {}
        for m in {n, self.rng.randrange(4)}:
            start = self.cells[m][-1][1] + 1 if self.cells[m] else 0
            positions = range(start, min(start + self.rng.choice([1, 1, 5, 32, 60, 150]), self.model.context))
            new[m] = [(self.rng.choice([3] * 30 + [4]), p) for p in positions]  # prefixes recur
        queues = {m: iter(cells) for m, cells in new.items()}
        order = self.rng.sample([m for m in new for _ in new[m]], sum(map(len, new.values())))
        batch = [Entry(*(cell := next(queues[m])), m, cell == new[m][-1]) for m in order]
        rows = self.cache.decode(batch)
        for m, row in zip([entry.sequence for entry in batch if entry.wants_logits], rows, strict=True):
            self.cells[m] = self.cells[m] + new[m]
            self.logits.append((self.cells[m], self.edited[m] < len(self.cells[m]), row))

    def remove(self, n):
        start = self.rng.randrange(len(self.cells[n]) + 2)
        stop = self.rng.choice([None, None, start + self.rng.randrange(50)])
        self.cache.remove(n, start, stop)
        before = [cell for cell in self.cells[n] if cell[1] < start]
        after = [cell for cell in self.cells[n] if stop is not None and cell[1] >= stop]
        if after and len(before + after) < len(self.cells[n]):
            self.edited[n] = min(self.edited[n], len(before))
        self.cells[n] = before + after
        if len(self.cells[n]) <= self.edited[n]:
            self.edited[n] = 10**9

    def shift(self, n):
        start, delta = self.rng.randrange(len(self.cells[n]) + 1), self.rng.choice([-20, -3, -1, 2, 9])
        stop = self.rng.choice([None, None, start + 20])
        moves = [start <= p < (stop or 10**9) for _, p in self.cells[n]]
        cells = [(t, p + delta * move) for (t, p), move in zip(self.cells[n], moves, strict=True)]
        positions = [-1, *(p for _, p in cells), self.model.context]
        if positions != sorted(set(positions)):
            with pytest.raises(Error, match="shift"):
                self.cache.shift(n, delta, start, stop)
        elif any(moves):
            self.cache.shift(n, delta, start, stop)
            self.cells[n], self.edited[n] = cells, min(self.edited[n], moves.index(True))

    def copy(self, n):
        self.cache.copy(n, m := self.rng.randrange(4))
        self.cells[m], self.edited[m] = self.cells[n], self.edited[n]

    def save_and_load(self, n):
        self.cache.save(n, self.file)
        self.cache.load(m := self.rng.randrange(4), self.file)
        self.cells[m], self.edited[m] = self.cells[n], self.edited[n]

    def assign(self, n):
        tokens = [token for token, _ in self.cells[self.rng.randrange(4)]]
        self.cache.assign(n, tokens)
        self.cells[n], self.edited[n] = [(token, p) for p, token in enumerate(tokens)], 10**9

    def keep(self, n):
        self.cache.keep(n)
        for m in set(self.cells) - {n}:
            self.cells[m], self.edited[m] = [], 10**9

    def clear(self, n):
        self.cache.clear()
        self.cells, self.edited = {n: [] for n in range(4)}, dict.fromkeys(range(4), 10**9)

    def run(self, operations):
        weights = {"decode": 24, "remove": 10, "shift": 5, "copy": 6, "assign": 3, "save_and_load": 2}
        weights |= {"keep": 1, "clear": 0.3}
        for name in self.rng.choices(list(weights), list(weights.values()), k=operations):
            used = self.cache.used_pages
            try:
                getattr(self, name)(self.rng.randrange(4))
            except CacheFull:
                assert self.model.config.sliding_window or self.cache.used_pages == used
            for n, cells in self.cells.items():
                assert list(zip(self.cache.tokens(n), self.cache.positions(n), strict=True)) == cells
            assert self.cache.sequences() == [n for n, cells in self.cells.items() if cells]
            check_pages(self.model)
        for n in self.cells:
            self.cache.remove(n)
        assert self.cache.used_pages == 0
        return self.logits


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("pages", [9, 1000])
@pytest.mark.parametrize("source", ["tiny", "tiny_window", "tiny_mixed"])
def test_random_operations_leak_nothing_and_keep_logits_exact(request, tmp_path, source, pages, seed):
    folder = request.getfixturevalue(source)
    fresh, model = llamapy.load(folder), load_with_pages(folder, pages, context=280)
    results = Lists(model, random.Random(seed), tmp_path / "s").run(150)
    exact = [(cells, row) for cells, edited, row in results if not edited]
    assert len(exact) > 10
    for cells, row in exact:
        np.testing.assert_array_equal(row, fresh.logits([token for token, _ in cells])[-1])


@pytest.mark.parametrize("family", ["llama", "mistral", "yarn"])
def test_edited_sequences_match_transformers(tmp_path, family):
    """With one layer, a key depends on nothing but its token and position, so even edits have an oracle."""
    folder = build_hf_model(tmp_path, num_hidden_layers=1, **FAMILIES[family])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    results = Lists(llamapy.load(folder), random.Random(0), tmp_path / "s").run(200)
    assert sum(edited for _, edited, _ in results) > 10
    for cells, _, row in results:
        tokens, positions = torch.tensor(cells).T[:, None]
        with torch.no_grad():
            logits = reference(tokens, torch.ones_like(tokens), positions).logits
        np.testing.assert_allclose(row, logits[0, -1], atol=1e-3)


def test_a_large_batch_is_cut_and_its_logits_keep_their_order(tiny):
    model, a, b = llamapy.load(tiny), random_tokens(300), random_tokens(300, seed=1)
    steps = record_steps(model)
    logits = model.cache.decode([e for pair in zip(entries(a, 7), entries(b, 2), strict=True) for e in pair])
    assert list(map(sum, steps)) == [256, 256, 88]
    np.testing.assert_array_equal(logits[0::2], model.logits(a))
    np.testing.assert_array_equal(logits[1::2], model.logits(b))
    assert model.cache.decode([]).shape == (0, 300)


def test_a_copy_shares_pages_until_it_writes(tiny):
    cache = llamapy.load(tiny).cache
    cache.decode(entries(random_tokens(100)))
    cache.copy(0, 1)
    assert cache.used_pages == 4
    cache.decode(entries([5], 0, 100) + entries([6], 1, 100))
    assert cache.used_pages == 5


def test_a_full_cache_changes_nothing(tiny):
    model, tokens = load_with_pages(tiny, 4), random_tokens(100)
    model.cache.decode(entries(tokens[:70]))
    with pytest.raises(CacheFull, match="takes 2 more pages, and 1 are free"):
        model.cache.decode(entries(tokens[70:], 0, 70) + entries([1], 1))
    assert (model.cache.sequences(), model.cache.tokens(0)) == ([0], tokens[:70])
    logits = model.cache.decode(entries(tokens[70:], 0, 70))
    np.testing.assert_array_equal(logits, llamapy.load(tiny).logits(tokens)[70:])
    with pytest.raises(CacheFull, match=r"model\.cache"):
        model.generate("a")


def test_a_window_frees_pages_behind_accepted_tokens_only(tiny_window):
    model, tokens = llamapy.load(tiny_window), random_tokens(600)
    cache, expected, steps = model.cache, model.logits(tokens), record_steps(model)
    cache.decode(entries(tokens[:400]))
    cache.decode(entries(tokens[400:], 0, 400))
    assert cache.used_pages == 19 - 10

    steps.clear()
    cache.remove(0, 400)  # the whole of the last batch
    np.testing.assert_array_equal(cache.decode(entries(tokens[400:401], 0, 400))[0], expected[400])
    assert (steps, cache.used_pages) == ([[1]], 3)

    cache.remove(0, 200)
    np.testing.assert_array_equal(cache.decode(entries(tokens[200:201], 0, 200))[0], expected[200])


def test_edited_pages_are_never_taken_for_a_prefix(tiny):
    model, tokens = llamapy.load(tiny), random_tokens(200)
    model.cache.decode(entries(tokens))
    model.cache.remove(0, 40, 100)
    model.cache.shift(0, -60, 100)
    prompt = model.cache.tokens(0)
    model.cache.remove(0)
    done = model.generate(prompt, 5, 0, logprobs=0)
    assert (done, done.cached_tokens) == (llamapy.load(tiny).generate(prompt, 5, 0, logprobs=0), 40)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([(300, 3, 0, True)], "token id 300"),
        ([(1, 4, 0, True)], "goes on at position 3, not 4"),
        ([(1, 3, 0, True), (1, 3, 0, True)], "goes on at position 4, not 3"),
        ([(1, 3, 0, True), (1, -1, 1, True)], "sequence 1 goes on at position 0"),
        ([(1, 3, "a", True)], "the sequence is 'a'"),
        (entries([1] * 6, 0, 3), "position 8 is outside the context"),
        ([1, 2], "a batch is a list"),
    ],
)
def test_bad_batches(tiny, batch, message):
    cache = llamapy.load(tiny, context=8).cache
    cache.decode(entries([1, 2, 3]))
    with pytest.raises(Error, match=message):
        cache.decode(batch)
    assert (cache.sequences(), cache.tokens(0)) == ([0], [1, 2, 3])


def test_sliding_layers_keep_only_their_window_beside_full_ones(tmp_path):
    folder = build_hf_model(tmp_path, **FAMILIES["gemma3"], max_position_embeddings=9000)
    plenty, tokens = llamapy.load(folder), random_tokens(8000)
    model = load_with_pages(folder, 145)  # as much as 4,640 tokens would take, if every layer kept them all
    assert model.context > 8000
    model.cache.assign(0, tokens[:-1])
    (sequence,) = model.engine.cache.sequences
    assert [len(table.held) for table in sequence.tables.values()] == [250, 3]
    plenty.cache.assign(0, tokens[:-1])
    logits = [one.cache.decode(entries(tokens[-1:], 0, 7999)) for one in (model, plenty)]
    np.testing.assert_array_equal(*logits)


def test_a_shift_turns_each_kind_of_layer_by_its_own_rope(tiny_mixed):
    """RoPE sees only distances, so moving a whole text changes nothing."""
    model, tokens = llamapy.load(tiny_mixed), random_tokens(50)
    model.cache.assign(0, tokens[:-1])
    model.cache.shift(0, 300)
    np.testing.assert_allclose(
        model.cache.decode(entries(tokens[-1:], 0, 349))[0], model.logits(tokens)[-1], atol=1e-3
    )
