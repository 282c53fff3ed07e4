"""Keeping a model usable in a child process. Only the thread that forks lives on there, so whatever another
was doing would stay half done, and its locks held."""

import os
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

_locks: WeakSet[threading.RLock] = WeakSet()
_held: list[threading.RLock] = []
_resets: WeakKeyDictionary[object, Callable[..., None]] = WeakKeyDictionary()
_registry = threading.RLock()


def hold_while_forking(lock: threading.RLock) -> None:
    """A fork waits until no other thread holds this lock."""
    with _registry:
        _locks.add(lock)


def reset_in_children[Owner](owner: Owner, reset: Callable[[Owner], None]) -> None:
    _resets[owner] = reset


def _acquire() -> None:
    _registry.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


def _in_child() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)
    _release()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_in_child)
