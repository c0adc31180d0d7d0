"""Maps a file read-only without keeping it open.

Before Python 3.13 every mmap object holds a file descriptor, and a dataset has more
packed files than a process may have descriptors.
"""

import ctypes
import mmap
import os
import sys
import weakref
from typing import BinaryIO

import numpy as np

from offline_replay.system.arrays import Array


def map_file(file: BinaryIO, size: int) -> Array:
    """The file's bytes, valid for as long as the array or a view of it lives."""
    if size == 0:  # which no system maps
        return np.frombuffer(b"", np.uint8)
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    length = ctypes.c_size_t(size)
    flags = (mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))
    address = ctypes.c_void_p(libc.mmap(None, length, *flags))
    if address.value is None or address.value == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Reading ahead would fetch megabytes from a cold disk for each block of a few hundred bytes.
    libc.madvise(address, length, mmap.MADV_RANDOM)
    content = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(content, libc.munmap, address, length).atexit = False
    array = np.frombuffer(memoryview(content), np.uint8)
    array.flags.writeable = False
    return array
