"""What `paths` needs to know about one function's bytecode, in Python 3.11 and later."""

import bisect
import dis
import functools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

from bnorm.torch.tools.folding import reshapes

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NUMBERS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
# These, and every load, compute nothing.
_IDLE = ("NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "TO_BOOL")
# These work out the sizes for a reshape.
_ON_SIZES: tuple[str, ...] = (
    "BINARY_OP",
    "UNARY_NEGATIVE",
    "UNPACK_SEQUENCE",
    "UNPACK_EX",
    "BINARY_SLICE",
)
_ON_SIZES += ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE")
_SIZE_METHODS = ("size", "dim", "numel")
METADATA = {"dtype", "device", "shape", "ndim", "is_cuda", *_SIZE_METHODS}


class Chain(NamedTuple):
    """An expression such as `self.blocks[0].conv`, and what is done with its value."""

    steps: tuple[str | int, ...]
    span: range  # These are its instructions.
    call: int | None  # The instruction that calls it.
    none_test: int | None  # The jump that is taken only if it is None.
    is_sliced: bool
    given_to: tuple[str, int] | None  # The global function that it is passed to, and its position.


def _variables(instruction: dis.Instruction, action: str) -> list[str]:
    """Return the local variables that it loads or stores. One instruction can do two of these."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    words = instruction.opname.split("_")
    if "FAST" not in words and "DEREF" not in words:
        return []
    actions = [word for word in words if word in ("LOAD", "STORE")]
    return [name for name, word in zip(names, actions, strict=False) if word == action]


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


class Code:
    def __init__(self, code: CodeType, self_name: str | None) -> None:
        self._code, self.name = code, code.co_name
        self._all = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        self._offsets = [each.offset for each in self._all]
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        self.closures = [_analysed(each, self_name) for each in inner]
        self.chains = [
            self._chain(index)
            for index, each in enumerate(self._all)
            if _variables(each, "LOAD")[-1:] == [self_name]
            and self._all[index + 1].opname in _ATTRIBUTES
        ]
        loads = sum(_variables(each, "LOAD").count(self_name or "") for each in self._all)
        # It is true if the code does nothing with the module but read attributes.
        self.only_reads = loads == len(self.chains) and self_name not in code.co_cellvars

    def all_names(self) -> Iterator[str]:
        yield from self._code.co_names
        for inner in self.closures:
            yield from inner.all_names()

    def call_at(self, offset: int) -> int:
        """Return the instruction of the call that a frame with this `f_lasti` is making."""
        index = bisect.bisect_right(self._offsets, offset) - 1
        return index + (self._all[index].opname == "PRECALL")

    def is_return(self, index: int) -> bool:
        return self._all[index].opname.startswith("RETURN")

    def _target(self, index: int) -> int:
        return bisect.bisect_left(self._offsets, self._all[index].argval)

    def _call_of(self, index: int) -> int | None:
        """Return the instruction that calls the value which this one leaves, if one does."""
        # `depth` counts the values above it, of which one may be a call's slot for `self`.
        last = self._all[index]
        depth = int(last.opname == "LOAD_METHOD" or "NULL" in last.argrepr)
        while self._all[index := index + 1].opname not in _ENDS:
            each = self._all[index]
            effect = dis.stack_effect(each.opcode, each.arg, jump=False)
            if each.opname == "PRECALL":  # Python 3.11 counts the arguments here.
                effect += dis.stack_effect(self._all[index + 1].opcode, each.arg)
                index += 1
            if self._all[index].opname in _CALLS and depth + effect <= 0:
                arguments = each.arg if each.opname != "CALL_FUNCTION_EX" else 1 + (each.arg or 0)
                return index if depth >= (arguments or 0) + (each.opname == "CALL_KW") else None
            depth += effect
            if depth <= 0 and each.opname not in _IDLE:  # Something else has taken it.
                return None
            if each.opname in _ALWAYS_JUMP:
                index = max(index, self._target(index) - 1)
        return None

    def calls_of(self, name: str) -> Iterator[int]:
        for index, each in enumerate(self._all):
            is_named = each.argval == name and each.opname in (*_ATTRIBUTES, "LOAD_GLOBAL")
            if is_named and (call := self._call_of(index)) is not None:
                yield call

    def _given_to(self, start: int, end: int) -> tuple[str, int] | None:
        """Return the function and the position, if these are one of several plain arguments."""
        position = len(_variables(self._all[start], "LOAD")) - 1
        for each in reversed(self._all[:start]):
            if each.opname == "LOAD_GLOBAL" and "NULL" in each.argrepr:
                break
            if not each.opname.startswith("LOAD"):
                return None
            position += dis.stack_effect(each.opcode, each.arg)
        after = next(one for one in self._all[end + 1 :] if not one.opname.startswith("LOAD"))
        return (each.argval, position) if after.opname in ("PRECALL", "CALL") else None

    def _chain(self, index: int) -> Chain:
        steps, start = list[str | int](), index
        while True:
            first, second = self._all[index + 1], self._all[min(index + 2, len(self._all) - 1)]
            if first.opname in _ATTRIBUTES:
                steps.append(first.argval)
                index += 1
            elif first.opname in _NUMBERS and type(first.argval) is int and _is_subscript(second):
                steps.append(first.argval)
                index += 2
            else:
                break
        jump = index + 1 + (first.opname == "TO_BOOL")
        is_tested = self._all[jump].opname.endswith(("IF_NONE", "IF_FALSE"))
        is_sliced = any(
            "SLICE" in each.opname or isinstance(each.argval, slice)
            for each in self._all[index + 1 : index + 8]
        )
        call, none_test = (None, jump) if is_tested else (self._call_of(index), None)
        span = range(start, index + 1)
        return Chain(tuple(steps), span, call, none_test, is_sliced, self._given_to(start, index))

    def _after(self, index: int, untaken: Collection[int]) -> list[int]:
        each = self._all[index]
        if each.opname in _ENDS:
            return []
        if each.opname in _ALWAYS_JUMP:
            return [self._target(index)]
        is_branch = each.opcode in dis.hasjrel and index not in untaken
        return [index + 1, self._target(index)] if is_branch else [index + 1]

    def _values_read(self, index: int) -> list[str]:
        """Return the variables that an instruction loads for more than their shape or type."""
        names = _variables(self._all[index], "LOAD")
        if not names:
            return []
        before, after = self._all[index - 1], self._all[index + 1]
        is_argument = after.opname in ("PRECALL", "CALL") and len(names) == 1
        takes_shape = is_argument and before.argval in ("len", *reshapes.LIKE_ANOTHER)
        reads_shape = after.opname in _ATTRIBUTES and after.argval in METADATA
        return names[:-1] if takes_shape or reads_shape else names

    def _is_read_from(self, index: int, variable: str, untaken: Collection[int]) -> bool:
        waiting = [index]
        for at in waiting:
            each = self._all[at]
            is_deleted = each.opname == "DELETE_FAST" and each.argval == variable
            if variable in _variables(each, "STORE") or is_deleted:
                continue
            if variable in self._values_read(at):
                return True
            waiting += [each for each in self._after(at, untaken) if each not in waiting]
        return False

    def _fetches_a_reshape(self, index: int) -> bool:
        """Whether it loads a function that reshapes a tensor, or that gives a size."""
        each = self._all[index]
        if each.opname == "LOAD_GLOBAL":
            return each.argval == "len"
        is_named = each.opname in _ATTRIBUTES and each.argval in (*reshapes.NAMES, *_SIZE_METHODS)
        return is_named and not any(index in chain.span for chain in self.chains)

    def destination(
        self, call: int, untaken: Collection[int], passing: Collection[int] | None = None
    ) -> int | None:
        """Return the call or the return that alone gets this call's result, with no branch between.

        The jumps `untaken` are known to fall through. A loop may go round, as one over layers does.
        `passing` is given if this code was watched as it ran, so that its reshapes are known to
        keep the channels. It has the calls of modules that only reshape.
        """
        index, holders = call, set[str]()  # The result is in these variables,
        on_stack, is_on_top = 1, True  # and so many times on the stack.
        open_reshapes = 0
        for _ in self._all:
            index = self._after(index, {index})[0]
            each = self._all[index]
            if each.opname in _IDLE:
                continue
            if each.opname in (*_CALLS, "RETURN_VALUE"):
                if index not in (passing or ()) and not open_reshapes:
                    break
                open_reshapes -= index not in (passing or ())
                continue
            if passing is not None and self._fetches_a_reshape(index):
                open_reshapes, is_on_top = open_reshapes + 1, False
                continue
            is_idle = each.opname.startswith(("LOAD", "STORE_FAST", "STORE_DEREF"))
            is_idle |= each.opname in (*_ALWAYS_JUMP, "FOR_ITER") or index in untaken
            is_on_sizes = _is_subscript(each) or (passing is not None and each.opname in _ON_SIZES)
            if not (is_idle or (is_on_sizes and (open_reshapes or not on_stack))):
                return None
            if is_on_top and each.opname in _ATTRIBUTES:
                return None
            for name in _variables(each, "STORE"):
                holders = holders | {name} if on_stack else holders - {name}
                on_stack = max(on_stack - 1, 0)
            read = self._values_read(index)
            on_stack += sum(name in holders for name in read)
            is_on_top = read == _variables(each, "LOAD") and not holders.isdisjoint(read[-1:])
        else:
            return None
        is_return = each.opname == "RETURN_VALUE"
        is_read_later = any(
            name in self._code.co_cellvars
            or (not is_return and self._is_read_from(index + 1, name, untaken))
            for name in holders
        )
        return index if on_stack == 1 and not is_read_later else None

    def branches_after(self, names: Collection[str]) -> bool:
        """Whether a branch follows the first use of one of these attributes, or can avoid it.

        A test of whether the bias is None does not count.
        """
        ends = (chain.span.stop for chain in self.chains if chain.steps == ("bias",))
        tests = {index for index in ends if self._all[index].opname.endswith("_NONE")}
        uses = (
            index
            for index, each in enumerate(self._all)
            if each.opname in (*_ATTRIBUTES, "LOAD_SUPER_ATTR")
            and each.argval in names
            and self._all[index + 1].argval not in METADATA
        )
        first = next(uses, 0)
        later = (index for index in range(first, len(self._all)) if index not in tests)
        return self.can_bypass({first}, None, ()) or any(len(self._after(i, ())) > 1 for i in later)

    def can_bypass(self, calls: Collection[int], end: int | None, untaken: Collection[int]) -> bool:
        """Whether a path comes to `end`, or else to a return, without passing one of `calls`."""
        waiting = [0]
        for index in waiting:
            if index in calls:
                continue
            if self.is_return(index) if end is None else index == end:
                return True
            waiting += [each for each in self._after(index, untaken) if each not in waiting]
        return False


_analysed = functools.cache(Code)  # Sites are compared by the identity of these.


def name_of_self(code: CodeType) -> str | None:
    """A method's first argument is its module, and a closure has that of its method."""
    return "self" if "self" in code.co_freevars else next(iter(code.co_varnames), None)


def code_of(code: CodeType) -> Code:
    return _analysed(code, name_of_self(code))


def attributes_read(code: CodeType, position: int) -> set[str] | None:
    """Return the attributes that a function reads of one argument, or None if it does more."""
    found = _analysed(code, code.co_varnames[position]) if position < code.co_argcount else None
    return {str(chain.steps[0]) for chain in found.chains} if found and found.only_reads else None
