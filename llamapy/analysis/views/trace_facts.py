"""Run a trace, and keep what its page shows."""

import base64
import inspect
import textwrap
import zlib
from typing import Any

import numpy as np

from ...backends import reference_extended as reference
from ...errors import Error
from ...graph.nodes import Attends, Node, Route
from ...progress import Progress, printable
from ...sampling.logprobs import Logprob, log_softmax
from ...tokenizer import Tokenizer
from ..tracing import Trace
from .nodes import described

CANDIDATES = 10  # shown for each position

type Choice = tuple[int, float]  # a token and its probability


def trace_facts(trace: Trace, tokenizer: Tokenizer, progress: Progress) -> dict[str, Any]:
    nodes, tokens, known = trace.nodes, trace.tokens, tokenizer.vocab_size
    source, lines = _source(nodes)
    operations, attention, experts, predictions = described(nodes), [], [], []
    for index, (node, values) in enumerate(trace):
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise Error(f"{node.name} computed NaN or infinity: the weights are damaged; get the file again")
        last_row = base64.b64encode(values[-1].astype("<f4").tobytes()).decode()
        operations[index] |= {"line": lines[index], "low": low, "high": high, "last_row": last_row}
        if isinstance(node, Route):
            chosen, weights = np.hsplit(values.astype(float), 2)
            experts.append(
                {
                    "layer": node.layer,
                    "chosen": chosen.astype(int).tolist(),
                    "weights": weights.round(3).tolist(),
                }
            )
        if isinstance(node, Attends):
            attention.append(_packed(trace.attention_weights()))
        if node.layer is not None and nodes[index + 1].layer != node.layer:
            predictions.append([_likeliest(row, 1)[0] for row in trace.predict(values)[:, :known]])
        progress("tracing", index + 1, len(nodes))
    candidates = [_likeliest(row, CANDIDATES) for row in values[:, :known]]
    for operation, seconds in zip(operations, trace.timings(), strict=True):
        operation["seconds"] = seconds

    shown = {*tokens, *(token for choices in predictions + candidates for token, _ in choices)}
    return {
        "tokens": tokens,
        "pieces": {token: _piece(tokenizer, token) for token in shown},
        "source": source,
        "formulas": {node.operation: inspect.getsource(getattr(reference, node.operation)) for node in nodes},
        "operations": operations,
        "attention": attention,  # by layer
        "experts": experts,  # by layer that has some, position and rank
        "predictions": predictions,  # by layer and position
        "candidates": candidates,  # by position
    }


def _source(nodes: list[Node]) -> tuple[list[str], list[int]]:
    """The lines of the functions that recorded the nodes, and for each node the index of its line."""
    origins, lines, offsets = [node.origin for node in nodes if node.origin], list[str](), {}
    for code in dict.fromkeys(code for code, _ in origins):
        offsets[code] = len(lines) - code.co_firstlineno
        lines += [*textwrap.dedent(inspect.getsource(code)).splitlines(), ""]
    return lines[:-1], [offsets[code] + line for code, line in origins]


def _packed(weights: np.ndarray) -> str:
    """Each head's lower triangle, row by row. A byte holds a weight's square root, so small ones show."""
    triangles = weights[:, np.tri(weights.shape[1], dtype=bool)]
    levels = np.rint(np.sqrt(triangles.clip(0, 1)) * 255).astype(np.uint8)
    return base64.b64encode(zlib.compress(levels.tobytes(), 1)).decode()


def _likeliest(logits: np.ndarray, count: int) -> list[Choice]:
    logprobs = log_softmax(logits)
    best = int(logprobs.argmax())
    top = Logprob.of(best, logprobs, count).top if count > 1 else {best: logprobs.item(best)}
    return [(token, round(float(np.exp(logprob)), 5)) for token, logprob in top.items()]


def _piece(tokenizer: Tokenizer, token: int) -> str:
    """Control tokens, control characters and parts of characters are all made visible."""
    if token >= tokenizer.vocab_size:  # the embedding may have more rows
        return f"<{token}>"
    return printable(tokenizer.piece(token).decode(errors="backslashreplace") or tokenizer.spelling(token))
