"""Reads Dopamine's pickled set of row numbers without running anything.

The `pickle` module is not used: even with a restricted `find_class`, a few crafted
bytes make it allocate gigabytes or hash for ever. This follows the opcodes itself.
"""

import io
import pickletools
from typing import Any

from offline_replay.errors import COPY_AGAIN, DatasetError
from offline_replay.formats.byte_stream import read_whole
from offline_replay.formats.location import Location
from offline_replay.system.resources import require_memory

MAX_BYTES = 64 << 20
MAX_INDICES = 1_000_000

_OPCODES_AN_INTEGER = 20  # at most, in the oldest protocol
_BYTES_AN_OPCODE = 100

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "STRING", "BINSTRING"),
    *("SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "UNICODE", "BINUNICODE"),
    *("SHORT_BINUNICODE", "NONE", "NEWTRUE", "NEWFALSE"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_index_set(location: Location, most: int = MAX_INDICES) -> set[int]:
    """Time and memory are bounded by `most`, the number of integers that there can be."""
    data = read_whole(location, MAX_BYTES)
    opcodes = _OPCODES_AN_INTEGER * (min(most, MAX_INDICES) + 10)
    require_memory(_BYTES_AN_OPCODE * min(len(data), opcodes), location, COPY_AGAIN)
    try:
        return _Machine().run(data, opcodes)
    except (ValueError, TypeError, LookupError, OverflowError, Warning) as error:
        cause = f"it is not a pickled set of integers ({error!s:.100}), so it was not loaded"
        raise DatasetError(location, cause, COPY_AGAIN) from None


class _IntegerType:
    def __init__(self, code: object, *_: object) -> None:
        if not isinstance(code, str) or code not in {k + n for k in "iu" for n in "1248"}:
            raise ValueError("it holds a NumPy type that is not an integer")
        self.signed, self.size, self.big_endian = code[0] == "i", int(code[1]), False


def _scalar(kind: object, data: object) -> int:
    data = _latin1(data) if isinstance(data, str) else data  # as Python 2 wrote it
    if not isinstance(kind, _IntegerType) or not isinstance(data, bytes) or len(data) != kind.size:
        raise ValueError("it holds a malformed NumPy integer")
    return int.from_bytes(data, "big" if kind.big_endian else "little", signed=kind.signed)


def _latin1(text: object, _encoding: object = None) -> bytes:
    if not isinstance(text, str) or len(text) > 8:
        raise ValueError("it holds a malformed NumPy integer")
    return text.encode("latin1")


def _integers(items: list[Any]) -> set[int]:
    if not isinstance(items, list) or not all(type(i) is int and abs(i) < 1 << 60 for i in items):
        raise ValueError("it holds something other than row numbers")
    integers = set(items)
    items.clear()  # so that one list cannot be copied over and over
    return integers


_STAND_INS = {
    "builtins set": _integers,
    "__builtin__ set": _integers,
    "_codecs encode": _latin1,
    "numpy dtype": _IntegerType,
    "numpy.core.multiarray scalar": _scalar,
    "numpy._core.multiarray scalar": _scalar,
}


class _Machine:
    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, data: bytes, most_opcodes: int) -> set[int]:
        stream = io.BytesIO(data)
        sets = 0
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            self._apply(opcode.name, argument)
            # An empty set is one byte in the file and over two hundred in memory.
            sets += opcode.name in ("EMPTY_SET", "REDUCE") and isinstance(self._stack[-1], set)
            if count > most_opcodes or sets > 1:
                raise ValueError("it holds more than the limit of one set, with one number a row")
        if len(self._stack) != 1 or not isinstance(self._stack[0], set) or stream.read(1):
            raise ValueError("it holds something other than one set")
        return self._stack[0]

    def _apply(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name in _TUPLE_SIZES:
            stack.append(tuple(reversed([stack.pop() for _ in range(_TUPLE_SIZES[name])])))
        elif name == "REDUCE":
            arguments = stack.pop()
            stack.append(stack.pop()(*arguments))  # only stand-ins are callable
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("TUPLE", "LIST"):
            items = self._since_mark()
            stack.append(items if name == "LIST" else tuple(items))
        elif name in ("EMPTY_SET", "EMPTY_LIST"):
            stack.append(set() if name == "EMPTY_SET" else [])
        elif name == "ADDITEMS":
            integers = _integers(self._since_mark())
            set.update(stack[-1], integers)
        elif name in ("APPEND", "APPENDS"):
            items = [stack.pop()] if name == "APPEND" else self._since_mark()
            list.extend(stack[-1], items)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            wanted = argument or " ".join(reversed([stack.pop(), stack.pop()]))
            if wanted not in _STAND_INS:
                raise ValueError(f"it refers to {wanted.replace(' ', '.')}")
            stack.append(_STAND_INS[wanted])
        elif name == "BUILD" and isinstance(stack[-2], _IntegerType):
            state = stack.pop()
            stack[-1].big_endian = state[1] == ">"
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the opcode {name}")

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items
