"""Read a pickle as plain data. No name in it is looked up, so nothing is imported or run.

`pickletools` decodes the instructions, and this keeps their stack. Where Python would call a class
or a function, it only makes an `Object` that records the call.
"""

import dataclasses
import pickletools
from typing import Any, NamedTuple

from bnorm.checkpoints.formats.stored import FileError

MOST_INSTRUCTIONS = 1 << 24  # A tensor takes about 30.

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONSTANTS |= dict.fromkeys(("NEXT_BUFFER", "EXT1", "EXT2", "EXT4"))
_IDLE = ("PROTO", "FRAME", "READONLY_BUFFER")


class Name(NamedTuple):
    module: str
    name: str


class Reference(NamedTuple):
    """A persistent id, which stands for something outside the pickle."""

    key: Any


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Object:
    maker: Any  # This is the class or the function that would have been called.
    arguments: Any
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)  # as of a list
    entries: dict[str | int, Any] = dataclasses.field(default_factory=dict)  # as of a dict

    @property
    def name(self) -> str:
        return ".".join(self.maker) if isinstance(self.maker, Name) else "object"


def _name(module: object, name: object) -> Name:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("a name in its pickle is not text")
    return Name(module[:200], name[:200])


def _set(target: Any, pairs: list[Any]) -> None:
    """Any other key names no layer, and hashing a tuple that is nested deeply can take for ever."""
    entries = target.entries if isinstance(target, Object) else target
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        if isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 60):
            entries.update({key: value})


class Reader:
    def __init__(self, file: Any) -> None:
        """The file's `read` must not set aside more memory than there are bytes left."""
        self._file = file
        self.references: list[Any] = []
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def _since_mark(self) -> list[Any]:
        values, self._stack = self._stack, self._below_marks.pop()
        return values

    def _top(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _made_by(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._since_mark())
            case "LIST" | "FROZENSET":
                return self._since_mark()
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT" | "DICT":
                entries: dict[str | int, Any] = {}
                _set(entries, self._since_mark() if opcode == "DICT" else [])
                return entries
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *_ = self._top(3 if opcode == "NEWOBJ_EX" else 2)
                return Object(maker, arguments)
            case "GLOBAL":
                return _name(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _name(*self._top(2))
            case "INST":
                return Object(_name(*argument.split(" ", 1)), self._since_mark())
            case "OBJ":
                maker, *arguments = self._since_mark()
                return Object(maker, arguments)
            case "BINPERSID" | "PERSID":
                self.references.append(self._stack.pop() if argument is None else argument)
                return Reference(self.references[-1])
            case "DUP":
                return self._stack[-1]
        return _CONSTANTS.get(opcode, argument)  # The rest are numbers, text and bytes.

    def _follow(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "MARK":
                self._below_marks.append(self._stack)
                self._stack = []
            case "SETITEM" | "SETITEMS":
                pairs = self._top(2) if opcode == "SETITEM" else self._since_mark()
                _set(self._stack[-1], pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._top(1) if opcode == "APPEND" else self._since_mark()
                target = self._stack[-1]
                (target.items if isinstance(target, Object) else target).extend(values)
            case "BUILD":
                state = self._stack.pop()
                self._stack[-1].state = state
            case "POP" | "POP_MARK":
                self._stack.pop() if self._stack and opcode == "POP" else self._since_mark()
            case _ if opcode not in _IDLE:
                value = self._made_by(opcode, argument)
                self._stack.append(value)

    def load(self) -> Any:
        """Return the value of the next pickle in the file."""
        self._memo.clear()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):
            if count > MOST_INSTRUCTIONS:
                raise FileError(
                    f"its pickle passes the limit of {MOST_INSTRUCTIONS:,} instructions"
                )
            if opcode.name != "STOP":
                self._follow(opcode.name, argument)
        return self._stack.pop()
