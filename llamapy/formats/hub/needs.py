"""What a download is for, which decides what is fetched and what is checked first."""

from typing import NamedTuple


class Needs(NamedTuple):
    weights: bool = True
    tokenizer: bool = True  # it has no other
    memory: int | None = None  # that the weights must fit into
    quantize: str | None = None
    adapter: bool = False  # its adapter is wanted, even if it has a whole model too
