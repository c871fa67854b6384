"""Turns a pickle into a description of what loading it would do. Nothing is imported, called or even hashed.

`pickle.Unpickler` with a strict `find_class` is not enough: it allocates whatever a length or a memo index claims,
and hashing a deeply nested key hangs or crashes it.
"""

import os
import pickletools
from dataclasses import dataclass
from typing import IO, Any, cast

from kvexport.errors import CheckpointError

MAX_BYTES = 256 << 20
MAX_COST = 24_000_000  # An opcode costs 1, or 5 if it makes a container; a tensor comes to about 70.
MAX_MEMO_INDEX = 1 << 32

LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
COSTS = dict.fromkeys(("MARK", "EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT", "REDUCE", "NEWOBJ", "BINPERSID"), 5)
DICT, SET = "builtins.dict", "builtins.set"
PERSISTENT = "<persistent id>"


@dataclass(frozen=True, slots=True)
class Global:
    name: str  # With its module: "torch.FloatStorage".


class Object:
    """Stands for the result of calling `maker`, and records what was then done to it. Dictionaries are these too."""

    __slots__ = ("_fields", "args", "items", "keys", "maker", "state")

    def __init__(self, maker: str, args: tuple[Any, ...] = ()) -> None:
        self.maker = maker
        self.args = args
        self.state: Any = None
        self.keys: list[Any] = []  # Of a mapping's items. A sequence's keys are their positions.
        self.items: list[Any] = []
        self._fields: dict[str, Any] | None = None

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.keys, self.items, strict=True))

    def fields(self) -> dict[str, Any]:
        """A mapping's items under strings, or an instance's attributes."""
        holder = self.state if not self.items and isinstance(self.state, Object) else self
        if holder._fields is None:  # Kept, because very many objects can share one state.
            holder._fields = {key: value for key, value in holder.pairs() if isinstance(key, str)}
        return holder._fields


class Unpickler:
    """Reads pickles that follow one another in a file, and nothing past their ends."""

    def __init__(self, file: IO[bytes], where: str) -> None:
        self._input = cast(IO[bytes], _Limited(file, where))
        self._where = where
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.persistent_ids: list[Any] = []

    def load(self) -> Any:
        self._stack, self._below_marks, self._memo = [], [], {}
        cost = 0
        try:
            for opcode, argument, _ in pickletools.genops(self._input):
                cost += COSTS.get(opcode.name, 1)
                if cost > MAX_COST:
                    raise _too_large(self._where, f"about {MAX_COST // 2} values")
                if opcode.name in LITERALS:
                    self._stack.append(argument)
                else:
                    self._run(opcode.name, argument)
            return self._stack.pop()
        except CheckpointError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"{self._where} is a truncated or damaged pickle ({error!s:.200}); copy or save it again"
            ) from error

    def _run(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" if 0 <= argument < MAX_MEMO_INDEX:
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(CONSTANTS[opcode])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Object(DICT if opcode == "EMPTY_DICT" else SET))
            case "APPEND":
                self._append(self._pop(1))
            case "SETITEM":
                self._set_items(self._pop(2))
            case "GLOBAL":
                stack.append(Global(argument[:400].replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Global(".".join(part[:200] for part in self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*self._pop(2)))
            case "NEWOBJ_EX":
                maker, args, keywords = self._pop(3)
                stack.append(_call(maker, (args, keywords)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
                stack[-1] = Object(PERSISTENT, (stack[-1],))
            case "DUP":
                stack.append(stack[-1])
            case "POP" if stack:
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self._run_on_marked(opcode, argument)

    def _run_on_marked(self, opcode: str, argument: Any) -> None:
        marked = self._stack
        if not self._below_marks:
            raise ValueError(f"{opcode} is unsupported or out of place")
        self._stack = self._below_marks.pop()
        match opcode:
            case "TUPLE":
                self._stack.append(tuple(marked))
            case "LIST" | "FROZENSET":
                self._stack.append(marked if opcode == "LIST" else Object(SET, (marked,)))
            case "APPENDS" | "ADDITEMS":
                self._append(marked)
            case "SETITEMS":
                self._set_items(marked)
            case "DICT":
                self._stack.append(Object(DICT))
                self._set_items(marked)
            case "OBJ":
                self._stack.append(_call(marked[0], tuple(marked[1:])))
            case "INST":
                self._stack.append(Object(argument.replace(" ", "."), tuple(marked)))
            case "POP" | "POP_MARK":
                pass
            case _:
                raise ValueError(f"{opcode} is unsupported or out of place")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Object):
            target.keys.extend(range(len(target.items), len(target.items) + len(items)))
            target = target.items
        target.extend(items)

    def _set_items(self, flat: list[Any]) -> None:
        if len(flat) % 2:
            raise ValueError("a key has no value")
        self._stack[-1].keys.extend(flat[::2])
        self._stack[-1].items.extend(flat[1::2])


def _call(maker: Any, args: Any) -> Object:
    if not isinstance(args, tuple):
        raise TypeError("a call's arguments are not a tuple")
    result = Object(maker.name if isinstance(maker, Global) else "<unknown>", args)
    if result.maker == "collections.OrderedDict" and args:  # Python 2 passed the items as a list of pairs.
        result.keys, result.items, result.args = [key for key, _ in args[0]], [item for _, item in args[0]], ()
        args[0].clear()  # Or a pickle could have it copied again and again.
    return result


class _Limited:
    """Refuses a claimed length before the file allocates it."""

    def __init__(self, file: IO[bytes], where: str) -> None:
        self._file, self._where, self._left = file, where, MAX_BYTES
        self._file_size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def read(self, size: int) -> bytes:
        if size > self._file_size:
            raise ValueError(f"it claims {size} bytes of {self._file_size}")
        self._left -= size
        if self._left < 0:
            raise _too_large(self._where, f"{MAX_BYTES} bytes")
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(min(self._left, 1 << 20))
        self._left -= len(line)
        return line


def _too_large(where: str, limit: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is damaged, or its pickle is past the limit of {limit}; "
        "keep large data in tensors, not in lists or NumPy arrays"
    )
