from .pages import CacheLayer, KVCache, Sequence

__all__ = ["CacheLayer", "KVCache", "Sequence"]
