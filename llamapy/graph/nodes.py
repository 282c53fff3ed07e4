"""A type of node for each operation. `backends/reference.py` has each one's definition in NumPy."""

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


class Input(Node):
    values: np.ndarray  # (tokens, width), read anew at every run


class Embed(Node):
    table: Matrix  # (vocab_size, dim)
    tokens: PerStep


class Rmsnorm(Node):
    x: Tensor
    weight: np.ndarray  # (width,), or (head_size,) to norm each head on its own
    epsilon: float


class Matmul(Node):
    x: Tensor  # (tokens, inputs)
    weight: Matrix  # (outputs, inputs)
    bias: np.ndarray | Tensor | None  # (outputs,), or after fusing the tensor of an `add`


class Add(Node):
    a: Tensor
    b: Tensor


class Swiglu(Node):
    gate: Tensor
    up: Tensor


class Rotations(Node):
    frequencies: np.ndarray  # (head_size / 2,)
    magnitude: float
    positions: PerStep


class Rope(Node):
    x: Tensor  # (tokens, heads * head_size)
    rotations: Tensor  # (tokens, head_size)


class Attention(Node):
    q: Tensor  # (tokens, heads * head_size)
    k: Tensor  # (tokens, kv_heads * head_size), as is v
    v: Tensor
    cache: CacheLayer


class KeepWanted(Node):
    x: Tensor
    wanted: PerStep
