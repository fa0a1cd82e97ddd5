"""Calls the library that the `softverbs` command has preloaded into this process."""

from __future__ import annotations

import ctypes
import os

_PROCESS = ctypes.CDLL(None, use_errno=True)


def has(function: str) -> bool:
    return hasattr(_PROCESS, function)


def call(function: str, *arguments: int | bytes) -> int:
    """Calls a function that returns an `int`, or -1 with `errno` set."""
    if not has(function):
        raise RuntimeError("this process was not started by `softverbs run` or `softverbs check`")
    result: int = _PROCESS[function](*arguments)
    if result < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{function}: {os.strerror(errno)}")
    return result
