"""Buffers next to inaccessible pages, so that an out-of-bounds access by compiled code kills the process."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np

_PROT_NONE = 0


class GuardedRegion:
    """Writable pages with a PROT_NONE page on each side."""

    def __init__(self, page_count=16):
        memory = np.frombuffer(mmap.mmap(-1, (page_count + 2) * mmap.PAGESIZE), np.uint8)
        for guard in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE) == 0
        self._bytes = memory[mmap.PAGESIZE : -mmap.PAGESIZE]

    def copy_array(self, array, at_end):
        """Return a copy of `array` that touches the upper guard page if `at_end`, otherwise the lower one."""
        assert array.nbytes <= len(self._bytes)
        start = len(self._bytes) - array.nbytes if at_end else 0
        copy = self._bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        copy.flags.writeable = array.flags.writeable
        return copy


def guard_arguments(function, at_end):
    """Wrap `function` so that it receives a guarded copy of each array argument, outputs included."""
    regions = [GuardedRegion() for _ in range(8)]

    def call_guarded(*arguments):
        copies = [
            regions[index].copy_array(argument, at_end) if isinstance(argument, np.ndarray) else argument
            for index, argument in enumerate(arguments)
        ]
        result = function(*copies)
        for argument, copy in zip(arguments, copies, strict=True):
            if isinstance(argument, np.ndarray) and argument.flags.writeable:
                argument[...] = copy
        return result

    return call_guarded


def run_in_subprocess(function):
    """Call a module-level function of the tests in a new interpreter, and return the completed process."""
    code = f"from {function.__module__} import {function.__name__} as run; run()"
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
