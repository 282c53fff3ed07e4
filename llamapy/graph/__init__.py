from .recording import Graph

__all__ = ["Graph"]
