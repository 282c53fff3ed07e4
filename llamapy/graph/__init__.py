"""A model's computation as a list of nodes, which a back end replays at every step. `nodes` has a type for
each operation, `recording` makes the list, and `pruning` removes work from it."""

from .recording import Graph

__all__ = ["Graph"]
