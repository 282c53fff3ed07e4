"""Finding a page whose keys and values were computed from the tokens that a new prompt starts with.

A page's contents follow from its own tokens and all those before them. So its key is a digest of the earlier
tokens, then its own. In sorted order, the key that agrees longest with another is one of its two neighbours.
"""

from array import array
from bisect import bisect_left
from hashlib import blake2b

type Key = tuple[int, ...]


def digest(key: Key) -> int:
    """What the next page's key starts with. Cryptographic, so that no prompt can pose as another."""
    data = key[0].to_bytes(16) + array("i", key[1:]).tobytes()
    return int.from_bytes(blake2b(data, digest_size=16).digest())


def salt_digest(salt: str) -> int:
    """What a first page's key starts with, in place of 0."""
    data = salt.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(data, digest_size=16, person=b"salt").digest())


class PrefixIndex:
    def __init__(self) -> None:
        self._keys: list[Key] = []  # sorted
        self._pages: list[int] = []  # in the same order
        self._key_of: dict[int, Key] = {}

    def length(self, page: int) -> int:
        """How many of a page's slots are indexed. Those must not be overwritten."""
        return len(self._key_of.get(page, (0,))) - 1

    def add(self, key: Key, page: int) -> int | None:
        """Index a page. If another had the same key, this one replaces it, and that one is returned."""
        self.remove(page)
        at = bisect_left(self._keys, key)
        twin = self._pages[at] if self._keys[at : at + 1] == [key] else None
        if twin is not None:
            self.remove(twin)
        self._keys.insert(at, key)
        self._pages.insert(at, page)
        self._key_of[page] = key
        return twin

    def remove(self, page: int) -> None:
        if key := self._key_of.pop(page, None):
            at = bisect_left(self._keys, key)
            del self._keys[at], self._pages[at]

    def find(self, key: Key) -> tuple[int, int]:
        """(count, page): the page that starts with the most of a key's tokens. A count of 0 means none."""
        at = bisect_left(self._keys, key)
        if self._keys[at : at + 1] == [key]:
            return len(key) - 1, self._pages[at]
        neighbours = range(len(self._keys))[max(at - 1, 0) : at + 1]
        return max([(0, 0), *((_agreement(key, self._keys[i]) - 1, self._pages[i]) for i in neighbours)])


def _agreement(a: Key, b: Key) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
