"""A forked child has one thread, so a lock that another one held is never released there."""

import functools
import logging  # noqa: F401 - its own hook must run after ours, since imports take its lock
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["at_fork", "cached_property"]

_LOADED_IN_A_CALL = ("bytebudget", "PIL", "pypdf", "anyio")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that all instances share before Python 3.12."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def _finish_imports() -> None:
    """Wait for the modules that other threads are loading: importing one again does that."""
    seen: set[str] = set()
    while new := sys.modules.copy().keys() - seen:
        seen |= new
        for name in new:
            if name.partition(".")[0] in _LOADED_IN_A_CALL:
                with suppress(ImportError):
                    import_module(name)


at_fork(before=_finish_imports)
