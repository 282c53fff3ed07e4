"""A type of node for each operation. `backends/reference.py` and `reference_extended.py` define them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from types import CodeType
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from ..kv_cache import CacheLayer
from ..quant.tiles import Matrix, Weight


@dataclass(eq=False)
class Tensor:
    """A (tokens, width) float32 array that exists only while a step runs."""

    width: int
    wanted_only: bool = False  # it has rows only for the tokens whose logits are needed
    name: str = ""
    repeats: int = 1  # rows for each token. Inside `experts`, a token has one for each expert that it chose


# These stand for the lists of a `RunState`, which are known only when a step runs.
PerStep = Enum("PerStep", "tokens positions wanted")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Node:
    """A subclass is a dataclass, whose own fields are the operands."""

    output: Tensor
    name: str = field(default="", kw_only=True)
    layer: int | None = field(default=None, kw_only=True)
    origin: tuple[CodeType, int] | None = field(default=None, kw_only=True)  # the line that recorded it
    operation: ClassVar[str]  # `keep_wanted` for `KeepWanted`. Its kernels have this name too

    def __init_subclass__(cls) -> None:
        cls.operation = re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()
        cls.__doc__ = cls.__doc__ or cls.operation  # or `dataclass` writes one, which slows each start
        dataclass(cls, eq=False, repr=False)

    def __repr__(self) -> str:
        rows = "wanted" if self.output.wanted_only else "tokens"
        return f"{self.name or 'node'}: {self.operation} -> ({rows}, {self.output.width})"

    @cached_property
    def operands(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__ if name != "output"}

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The operands that other nodes compute."""
        return [x for x in self.operands.values() if isinstance(x, Tensor)]

    @property
    def weights(self) -> list[Weight]:
        """A node's own vectors count too, such as RoPE's frequencies."""
        arrays = (x for x in self.operands.values() if isinstance(x, Matrix | np.ndarray))
        return [x for x in arrays if isinstance(x, Matrix) or x.ndim == 1]

    def with_operands(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, **{name: change(x) for name, x in self.operands.items()})


class RowByRow(Node):
    """A row of the output needs nothing but the same row of each operand."""


class Input(Node):
    values: np.ndarray  # (tokens, width), read anew at every run


class Embed(Node):
    table: Matrix  # (vocab_size, dim)
    tokens: PerStep


class Rmsnorm(RowByRow):
    x: Tensor
    weight: np.ndarray  # (width,), or (head_size,) to norm each head on its own
    epsilon: float


class Matmul(RowByRow):
    x: Tensor  # (tokens, inputs)
    weight: Matrix  # (outputs, inputs)
    bias: np.ndarray | Tensor | None  # (outputs,), or after fusing the tensor of an `add`


class Add(RowByRow):
    a: Tensor
    b: Tensor


class Swiglu(RowByRow):
    gate: Tensor
    up: Tensor


class Rotations(Node):
    frequencies: np.ndarray  # (head_size / 2,)
    magnitude: np.ndarray  # (head_size,)
    positions: PerStep


class Rope(Node):
    x: Tensor  # (tokens, heads * head_size)
    rotations: Tensor  # (tokens, head_size)


class Attends(Node):
    """What every kind of attention has."""

    q: Tensor  # (tokens, heads * head_size)
    cache: CacheLayer


class Attention(Attends):
    k: Tensor  # (tokens, kv_heads * head_size), as is v
    v: Tensor


class KeepWanted(Node):
    x: Tensor
    wanted: PerStep


# LLaMA has none of the rest.


class Scale(RowByRow):
    x: Tensor
    factor: np.ndarray  # (1,)


class ScaleByPosition(Node):
    x: Tensor
    strength: float
    period: int
    positions: PerStep


class Softcap(RowByRow):
    x: Tensor
    cap: float


class Geglu(RowByRow):
    gate: Tensor
    up: Tensor


class ClampedSwiglu(RowByRow):
    gate: Tensor
    up: Tensor


GATES: dict[str, type[Swiglu | Geglu | ClampedSwiglu]] = {
    x.operation: x for x in (Swiglu, Geglu, ClampedSwiglu)
}


class Columns(RowByRow):
    x: Tensor
    start: int
    stop: int


class Unpair(RowByRow):
    x: Tensor
    head_size: int


class SinkAttention(Attention):
    sinks: np.ndarray  # (heads,)


class SharedAttention(Attends):
    """It reads the cache that an earlier layer has filled."""


class Route(RowByRow):
    logits: Tensor  # (tokens, experts)
    count: int
    normalize: bool
    scales: np.ndarray | None  # (experts,)


class Experts(RowByRow):
    x: Tensor  # (tokens, dim)
    routes: Tensor  # (tokens, 2 * count)
    w1: Matrix  # (experts, hidden_dim, dim), as is w3
    w3: Matrix
    w2: Matrix  # (experts, dim, hidden_dim)
    gate: str  # one of `GATES`
    b1: np.ndarray | None  # the matrices' biases, each expert's after the last one's
    b3: np.ndarray | None
    b2: np.ndarray | None
