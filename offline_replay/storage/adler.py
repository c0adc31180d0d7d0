"""zlib's Adler-32, for compiled code that checks a block without taking the GIL."""

import numpy as np
from numba import carray

from offline_replay.system.compiled import compiled, pointer

_MODULUS = 65_521
# A piece is small enough for sums of 32 bits. With weights of 16, the compiler can use an
# instruction that multiplies and adds.
_PIECE = 4096
_POSITIONS = np.arange(_PIECE, dtype=np.int16)


@compiled
def adler32(address: int, size: int, seed: int) -> int:
    low, high = seed, 0
    for start in range(0, size, _PIECE):
        piece = carray(pointer(address + start), min(_PIECE, size - start), np.uint8)
        total = weighted = np.int32(0)
        for position in range(len(piece)):
            total = np.int32(total + piece[position])
            product = np.int32(_POSITIONS[position]) * np.int32(piece[position])
            weighted = np.int32(weighted + np.int32(product))
        low += int(total)
        high = (high + low * len(piece) - int(weighted)) % _MODULUS
        low %= _MODULUS
    return high << 16 | low
