"""Numba's compiler with our settings, and the raw-memory primitives that it lacks."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from offline_replay.system.loop_cache import LoopCache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BYTES = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)


def compiled(function: _Function) -> _Function:
    """Compiles on first use, releases the GIL, and keeps the result for later processes."""
    result: _Function = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError, OSError):  # there is no folder that Numba may write
        vars(result)["_cache"] = LoopCache(function)
    return result


def _pointer(_context: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTES)

    return types.voidptr(types.int64), generate


def _copy(_context: Any, destination: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        destination, source = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memcpy(builder, destination, source, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


def _prefetch(_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_l2, of_data = number(0), number(2), number(1)
        target = builder.inttoptr(arguments[0], _BYTES)
        builder.call(function, [target, for_reading, into_l2, of_data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _loader(bits: int) -> Any:
    def load(_context: Any, address: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            source = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(source, align=1), _WORD)

        return types.int64(types.int64), generate

    return intrinsic(load)


def _storer(bits: int) -> Any:
    def store(_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            target = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            builder.store(builder.trunc(arguments[1], ir.IntType(bits)), target, align=1)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64), generate

    return intrinsic(store)


def _call(_context: Any, function: Any, arguments: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


# Addresses are passed as integers at run time; compiled code that holds one cannot be kept.
pointer = intrinsic(_pointer)  # pointer(address), for numba.carray
copy = intrinsic(_copy)  # copy(destination, source, size)
prefetch = intrinsic(_prefetch)  # prefetch(address); any address is safe
call = intrinsic(_call)  # call(function, (word, ...)) for a C function of pointers and sizes
# load8(address) and store8(address, value), at any alignment. Loads are unsigned below 64 bits.
load8, load16, load32, load64 = map(_loader, (8, 16, 32, 64))
store8, store16, store32, store64 = map(_storer, (8, 16, 32, 64))


@compiled
def address_of(array: Any) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]
