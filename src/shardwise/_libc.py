"""The C library, for what Python has no call for."""

import ctypes
import functools
import os
import sys


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def return_free_memory() -> None:
    """glibc keeps what was freed. After weights have moved into segments, that is a second copy of them."""
    if sys.platform == "linux" and hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)
