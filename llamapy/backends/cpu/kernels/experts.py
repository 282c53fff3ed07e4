"""A mixture of experts, on the matmul that every other product uses.

A *choice* is one token's use of one expert. Each choice gets a row, and the rows are sorted by expert. Then
an expert's tokens lie side by side, as `matmul` wants them, and its weights are read once for them all.
"""

from typing import NamedTuple

from numba import float32, int64

from ....quant.formats import BLOCK
from ..abi import ExpertProducts, Floats, Job, Rows, Words
from .exponential import exp
from .language import as_words, call, inline, row
from .operators import clear_padding
from .simd import fma, load, store, zeros

READING_COST = 4  # bringing a tile in from memory takes about as long as multiplying it by so many tokens


class Order(NamedTuple):
    """What `sort_choices` writes."""

    starts: Words  # (experts + 1,): each expert's first row
    work: Words  # (experts + 1,): the cost of a tile of each expert, summed over the experts before this one
    rows: Words  # (tokens, count): each choice's row


@inline
def order_in(tensor: Rows, experts: int) -> Order:
    words = as_words(tensor.data)
    return Order(words, words + (experts + 1), words + 2 * (experts + 1))


def route(job: Job, out: Rows, logits: Rows, count: int, normalize: int, scales: Rows) -> None:
    shares, experts = job.scratch, logits.width
    for token in range(job.first, job.last):
        scores, top = row(logits, token), row(logits, token)[0]
        for expert in range(experts):
            top = max(top, scores[expert])
        for i in range(0, experts, BLOCK):
            store(shares + i, exp(load(scores + i, BLOCK) - top))
        of_all = of_chosen = float32(0)
        for expert in range(experts):
            of_all += shares[expert]

        clear_padding(out, token)
        chosen, weights = row(out, token), row(out, token) + count
        for rank in range(count):
            best = largest_of(shares, experts)
            chosen[rank], weights[rank] = best, shares[best] * (scales.data[best] if scales.width else 1)
            of_chosen += shares[best]
            shares[best] = -1
        for rank in range(count):  # a NaN among the others must show too
            weights[rank] /= of_chosen + 0 * of_all if normalize else of_all


@inline
def largest_of(values: Floats, count: int) -> int:
    """Its index, which is in bounds even among NaNs."""
    best, largest = 0, values[0]
    for i in range(1, count):
        if values[i] > largest:
            best, largest = i, values[i]
    return best


def sort_choices(job: Job, out: Rows, routes: Rows, experts: int) -> None:
    """A counting sort, in one job for all tokens."""
    order, next_row, count = order_in(out, experts), as_words(job.scratch), routes.width // 2
    for expert in range(experts):
        next_row[expert] = 0
    for token in range(job.last):
        for rank in range(count):
            next_row[int(row(routes, token)[rank])] += 1
    order.starts[0] = order.work[0] = 0
    for expert in range(experts):
        tokens, next_row[expert] = next_row[expert], order.starts[expert]
        order.starts[expert + 1] = order.starts[expert] + tokens
        order.work[expert + 1] = order.work[expert] + (tokens + READING_COST if tokens else 0)
    for token in range(job.last):
        for rank in range(count):
            expert = int(row(routes, token)[rank])
            order.rows[token * count + rank] = next_row[expert]
            next_row[expert] += 1


def spread(job: Job, out: Rows, x: Rows, sorting: Rows, experts: int, count: int) -> None:
    """Copy each token to the rows of its choices."""
    rows = order_in(sorting, experts).rows
    for choice in range(job.first, job.last):
        source, target = row(x, choice // count), row(out, rows[choice])
        for i in range(0, x.stride, BLOCK):
            store(target + i, load(source + i, BLOCK))


def expert_matmul(job: Job, matmul: int, sorting: Rows, products: ExpertProducts) -> None:
    """Lay the chosen experts' tiles end to end, each as long as it takes. A job has an equal stretch of that,
    so the threads have equal work however the tokens have chosen."""
    order, tiles = order_in(sorting, products.experts), products.tiles
    total = order.work[products.experts] * tiles
    begin, end = total * job.part // products.jobs, total * (job.part + 1) // products.jobs
    for expert in range(products.experts):
        before, cost = order.work[expert] * tiles, order.work[expert + 1] - order.work[expert]
        if cost and before < end and before + cost * tiles > begin:
            first_tile, last_tile = max(-((before - begin) // cost), 0), min(-((before - end) // cost), tiles)
            arguments = products.arguments + expert * products.argument_words
            start, stop = int64(order.starts[expert]), int64(order.starts[expert + 1])
            for tile in range(first_tile, last_tile):
                call(matmul, arguments, start, stop, tile, job.scratch)


def weighted_sum(job: Job, out: Rows, results: Rows, routes: Rows, sorting: Rows, experts: int) -> None:
    """In the order of each token's own ranking, so that no other token can change a bit."""
    rows, count = order_in(sorting, experts).rows, routes.width // 2
    for token in range(job.first, job.last):
        own, weights = rows + token * count, row(routes, token) + count
        for i in range(0, out.stride, BLOCK):
            total = zeros(1, BLOCK)
            for rank in range(count):
                total = fma(load(row(results, own[rank]) + i, BLOCK), weights[rank], total)
            store(row(out, token) + i, total)
