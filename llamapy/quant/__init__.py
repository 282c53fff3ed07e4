from .formats import F32, Q4_0, Q8_0, tile, untile

__all__ = ["F32", "Q4_0", "Q8_0", "tile", "untile"]
