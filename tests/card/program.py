"""Turn a kernel's PTX into a table of instructions, which `machine.cc` runs."""

import ctypes
import hashlib
import os
import re
import subprocess
from typing import NamedTuple

import numpy as np
from card import instructions
from card.instructions import Spelling
from card.run import BUILD, HERE

FAULTS = (
    *("an address outside its allocations", "a misaligned address"),
    *("a race between programs", "a race between warps", "lanes that wait at different places"),
)
SPECIAL = ("%tid.x", "%ctaid.x", "%laneid", "%nctaid.x")
PLAIN, BRANCH, BARRIER, RETURN, WHOLE_WARP = range(5)
MOST_OPERANDS = 11
INSTRUCTION = np.dtype(
    [
        *(("run", "u8"), ("offset", "i8"), ("kind", "i4"), ("predicate", "i4")),
        *(
            ("is_negated", "i4"),
            ("target", "i4"),
            ("line", "i4"),
            ("operands", "i4", MOST_OPERANDS),
        ),
    ]
)
NEVER_WRITTEN = 0xDEADBEEFDEADBEEF

machine = ctypes.CDLL(str(BUILD / "machine.so"))
functions = {None: 0}  # It has the address of the compiled code of each spelling.


def compile_missing(spellings):
    if not (missing := sorted(set(spellings) - functions.keys())):
        return
    header = "Warp *warp, const Instruction *instruction, u32 lanes"
    source = (HERE / "machine.h").read_text() + "".join(
        f'extern "C" void run{at}({header}) {{ {instructions.body(each)} }}  // {each.name}\n'
        for at, each in enumerate(missing)
    )
    path = BUILD / "instructions" / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not path.exists():
        exact = ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-mf16c", "-mfma"]
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-x", "c++", "-", "-O1", *exact, "-shared", "-fPIC", "-o", unfinished]
        subprocess.run(command, input=source, text=True, check=True)
        unfinished.replace(path)
    library = ctypes.CDLL(str(path))
    for at, each in enumerate(missing):
        functions[each] = ctypes.cast(library[f"run{at}"], ctypes.c_void_p).value


def kind_of(name):
    operation = name.partition(".")[0]
    if operation in instructions.OF_A_WARP or name.startswith("bar.warp"):
        return WHOLE_WARP
    return {"bra": BRANCH, "ret": RETURN, "bar": BARRIER, "barrier": BARRIER}.get(operation, PLAIN)


class Parameter(NamedTuple):
    name: str
    size: int
    is_pointer: bool


class Program:
    def __init__(self, ptx):
        head = re.search(r"\.entry (\w+)\((.*?)\)(.*?)\{", ptx, re.DOTALL)
        self.name, self.lines = head[1], ptx.split("\n")
        declared = re.finditer(r"\.param \.(\w+)[^,\n]* (\w+)(?=,|\s*$)", head[2])
        self.parameters = [
            Parameter(each[2], instructions.bits(each[1]) // 8, ".ptr" in each[0])
            for each in declared
        ]
        self.threads = int(re.search(r"\.reqntid (\d+)", head[3])[1])
        self.registers, self.labels = dict.fromkeys(SPECIAL, 0), {}  # Each has its first value.
        self.numbers = {name: at for at, name in enumerate(SPECIAL)}
        rows = [self.parsed(*each) for each in self.statements(ptx[: head.end()].count("\n") + 1)]
        compile_missing(spelling for spelling, *_ in rows)
        self.code = np.array(
            [
                (functions[spelling], *fields, self.labels.get(label, 0), line, operands)
                for spelling, *fields, label, line, operands in rows
            ],
            INSTRUCTION,
        )
        self.first_values = np.array([*self.registers.values()], np.uint64)

    def statements(self, first):
        count = 0
        for number, line in enumerate(self.lines[first:], first):
            line = line.partition("//")[0].strip()
            if line.startswith("$L__func_end"):
                return
            if re.fullmatch(r"[\w$]+:", line):
                self.labels[line[:-1]] = count
            elif not line.startswith((".loc", ".pragma")):
                for statement in (each.strip().lstrip("{} \t") for each in line.split(";")):
                    if statement and not statement.startswith("."):
                        count += 1
                        yield statement, number

    def register(self, name):
        if name not in self.numbers:
            if re.match(r"0[fFdD][0-9A-Fa-f]{8}", name):
                value = int(name[2:], 16)
            elif re.match(r"-?\d", name):
                value = int(name.rstrip("U"), 0) % 2**64
            else:
                assert "." not in name, f"the card lacks the special register {name}"
                value = 0 if name == "global_smem" else NEVER_WRITTEN
            self.numbers[name], self.registers[name] = len(self.numbers), value
        return self.numbers[name]

    def parsed(self, statement, line):
        sign, predicate, name, rest = re.match(
            r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement
        ).groups()
        kind, offset, operands, spelling = kind_of(name), 0, [], None
        if kind in (PLAIN, WHOLE_WARP):
            for part in filter(None, (each.strip(" \t{}") for each in rest.split(","))):
                if part.startswith("["):
                    part, _, added = map(str.strip, part.strip("[]").partition("+"))
                    slots = (8 * at for at, each in enumerate(self.parameters) if each.name == part)
                    offset = int(added or 0) + next(slots, 0)
                operands.append(self.register(part))
            braces = "result" if rest.startswith("{") else "source" if "{" in rest else ""
            spelling = Spelling(name, len(operands), braces if name.startswith("mov") else "")
        predicate = self.register(predicate) if predicate else -1
        operands += [0] * (MOST_OPERANDS - len(operands))
        return spelling, offset, kind, predicate, bool(sign), rest.strip(), line, operands

    def source_of(self, line):
        places = (each for each in self.lines[line::-1] if ".loc" in each)
        return next(places, "").rpartition("//")[2].strip()

    def run(self, arguments, programs, shared_bytes, bounds, seed):
        """Return a sentence for each kind of fault that the launch made."""
        lines, bounds = np.zeros(len(FAULTS), np.int64), np.array(bounds, np.uint64)
        code = self.code.ctypes, self.first_values.ctypes, len(self.first_values)
        grid = programs, self.threads, shared_bytes
        machine.launch(
            *code, arguments.ctypes, *grid, bounds.ctypes, len(bounds), lines.ctypes, seed
        )
        found = zip(FAULTS, lines, strict=True)
        return [
            f"{self.name} has {fault}, at {self.source_of(line)}" for fault, line in found if line
        ]
