"""The C++ of one PTX instruction. `R(k)` is its operand k in one lane, and the result is R(0).

Only what Triton emits for bnorm's kernels is here. Anything else raises.
"""

import re
from typing import NamedTuple

FLOATS = ("f32", "f64", "f16", "bf16")
TYPE = re.compile(r"[usb](8|16|32|64)|f32|f64|(b?f|s|u)16(x2)?|pred")
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
ROUNDINGS = {"rzi": "trunc", "rni": "nearbyint", "rmi": "floor", "rpi": "ceil"}
# These take their operands as the instruction's type.
FORMULAS = {
    "not": "~{a}",
    "neg": "-{a}",
    "sqrt": "sqrt({a})",
    "rcp": "1 / {a}",
    "rsqrt": "1 / sqrt({a})",
    "ex2": "exp2f({a})",
    "copysign": "copysign({b}, {a})",
    "popc": "__builtin_popcountll({a})",
}
# These are whole statements on bits.
STATEMENTS = {
    "cvta": "R(0) = R(1);",
    "selp": "R(0) = R(3) & 1 ? R(1) : R(2);",
    "prmt": """u64 both = (u64)(u32)R(2) << 32 | (u32)R(1); u32 result = 0;
        for (int k = 0; k < 4; k++) {
            int choice = R(3) >> 4 * k & 15; u8 byte = both >> 8 * (choice & 7);
            if (choice & 8) byte = byte & 128 ? 255 : 0;
            result |= (u32)byte << 8 * k;
        }
        R(0) = result;""",
    "lop3": """u32 result = 0;
        for (int k = 0; k < 8; k++) if (R(4) >> k & 1)
            result |= (k & 4 ? R(1) : ~R(1)) & (k & 2 ? R(2) : ~R(2)) & (k & 1 ? R(3) : ~R(3));
        R(0) = result;""",
}


class Spelling(NamedTuple):
    name: str  # as in "ld.global.v4.b32"
    operands: int
    braces: str  # It is "result" or "source" if a `mov` has several registers on that side.

    @property
    def operation(self):
        return self.name.partition(".")[0]

    @property
    def modifiers(self):
        return [each.partition("::")[0] for each in self.name.split(".")[1:]]

    @property
    def types(self):
        return [each for each in self.modifiers if TYPE.fullmatch(each)]

    def count(self, letter):
        return next((int(m[1]) for m in self.modifiers if re.fullmatch(rf"{letter}\d", m)), 1)


def bits(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.sub(r"\D", "", kind))


def get(kind, operand):
    if kind in FLOATS:
        return f"{kind}(R({operand}))"
    return f"(R({operand}) & 1)" if kind == "pred" else f"(({kind.replace('b', 'u')})R({operand}))"


def put(kind, value):
    if kind in FLOATS:
        return f"R(0) = to_{kind}({value});"
    return (
        f"R(0) = ({value}) & 1;"
        if kind == "pred"
        else f"R(0) = ({kind.replace('b', 'u')})({value});"
    )


def memory(spelling):
    (kind,), width, loads = spelling.types, spelling.count("v"), spelling.operation == "ld"
    word = f"u{bits(kind)}" if kind in FLOATS else kind.replace("b", "u")
    address = f"R({width if loads else 0}) + instruction->offset"
    place = f"warp, instruction, {address}, {width * bits(kind) // 8}"
    spaces = {
        "param": "warp->parameters + instruction->offset",
        "global": f"warp->in_global({place}, {'LOAD' if loads else 'STORE'})",
        "shared": f"warp->in_shared({place})",
    }
    (pointer,) = (spaces[each] for each in spelling.modifiers if each in spaces)
    moves = (f"R({k}) = at[{k}];" if loads else f"at[{k}] = R({k + 1});" for k in range(width))
    return f"{word} *at = ({word} *)({pointer}); {' '.join(moves)}"


def atomic(spelling):
    assert {"add", "global"} <= {*spelling.modifiers}, spelling
    (kind,) = spelling.types
    word, old = f"u{bits(kind)}", f"{kind}(old)" if kind in FLOATS else "old"
    place = (
        f"warp->in_global(warp, instruction, R(1) + instruction->offset, sizeof({word}), ATOMIC)"
    )
    total = put(kind, f"{old} + {get(kind, 2)}")
    return f"{word} *at = ({word} *){place}; u64 old = *at; {total} *at = R(0); R(0) = old;"


def move(spelling):
    (kind,), parts = spelling.types, spelling.operands - 1
    size = bits(kind) // parts
    if spelling.braces == "result":
        pieces = (f"R({k}) = (u{size})(whole >> {k * size});" for k in range(parts))
        return f"u64 whole = R({parts}); {' '.join(pieces)}"
    if spelling.braces == "source":
        return (
            f"R(0) = {' | '.join(f'(u64)(u{size})R({k + 1}) << {k * size}' for k in range(parts))};"
        )
    return "R(0) = R(1) & 1;" if kind == "pred" else "R(0) = R(1);"


def convert(spelling):
    to, source = spelling.types
    assert not (source == "f64" and to in ("f16", "bf16")), spelling
    if to.endswith("x2"):
        return f"R(0) = to_{to[:-2]}({get(source, 1)}) << 16 | to_{to[:-2]}({get(source, 2)});"
    if "sat" in spelling.modifiers and to in FLOATS:
        return put(to, f"fminf(fmaxf({get(source, 1)}, 0), 1)")
    rounding = next(filter(None, map(ROUNDINGS.get, spelling.modifiers)), "")
    return put(to, f"{rounding}({get(source, 1)})")


def compare(spelling):
    assert spelling.operands == 3, spelling
    (kind,), how = spelling.types, spelling.modifiers[0]
    a, b = get(kind, 1), get(kind, 2)
    has_nan = f"({a} != {a} || {b} != {b})"
    if how in ("nan", "num"):
        return f"R(0) = {'!' * (how == 'num')}{has_nan};"
    test = f"{a} {COMPARISONS[how[:2]]} {b}"
    return f"R(0) = {has_nan} || {test};" if how[2:] == "u" else f"R(0) = !{has_nan} && {test};"


def on_integers(spelling, kind):
    operation, modifiers, size = spelling.operation, spelling.modifiers, bits(kind)
    a, b, sign = get(kind, 1), get(kind, 2), kind[0].replace("b", "u")
    widest = "__int128" if sign == "s" else "unsigned __int128"
    if operation in ("mul", "mad"):
        result = f"{sign}{2 * size}" if "wide" in modifiers else kind
        product = f"({widest}){a} * {b}"
        product = f"({product}) >> {size}" if "hi" in modifiers else product
        return put(result, f"({product}) + {get(result, 3) if operation == 'mad' else 0}")
    if operation == "shf":
        count = "R(3) & 31" if "wrap" in modifiers else "(u32)R(3) > 32 ? 32 : R(3)"
        result = "both << count >> 32" if "l" in modifiers else "(u32)(both >> count)"
        return f"u64 both = (u64)(u32)R(2) << 32 | (u32)R(1); u32 count = {count}; R(0) = {result};"
    length, field = "(R(3) & 255)", "((1ull << (R(4) & 255)) - 1) << (R(3) & 255)"
    formulas = {
        "div": f"{b} == 0 ? -1 : {a} / {b}",
        "rem": f"{b} == 0 ? -1 : {a} % {b}",
        "min": f"{a} < {b} ? {a} : {b}",
        "max": f"{a} > {b} ? {a} : {b}",
        "abs": f"{a} < 0 ? -{a} : {a}",
        "shl": f"(u32)R(2) >= {size} ? 0 : (u64){a} << (u32)R(2)",
        "shr": f"({widest}){a} >> ((u32)R(2) > 64 ? 64 : (u32)R(2))",
        "bfe": f"{length} ? ({sign}64)((u64)(({sign}64){a} >> (R(2) & 255)) << (64 - {length}))"
        f" >> (64 - {length}) : 0",
        "bfi": f"(R(2) & ~({field})) | (R(1) << (R(3) & 255) & {field})",
    }
    return put(kind, formulas[operation]) if operation in formulas else None


def arithmetic(spelling):
    operation, kind = spelling.operation, spelling.types[-1]
    if (operation, kind) in (("add", "s16x2"), ("add", "u16x2")):
        return "R(0) = (u16)(R(1) + R(2)) | (u64)(u16)((R(1) >> 16) + (R(2) >> 16)) << 16;"
    a, b, c = (get(kind, operand) for operand in (1, 2, 3))
    if kind not in (*FLOATS, "pred") and (found := on_integers(spelling, kind)):
        return found
    if operation in OPERATORS:
        return put(kind, f"{a} {OPERATORS[operation]} {b}")
    if operation == "fma":
        return put(kind, f"{'fma' if kind == 'f64' else 'fmaf'}({a}, {b}, {c})")
    if operation in ("min", "max", "abs"):
        return put(kind, f"fabs({a})" if operation == "abs" else f"f{operation}({a}, {b})")
    return put(kind, FORMULAS[operation].format(a=a, b=b))


def shuffle(spelling):
    how = spelling.modifiers[1]
    sources = {"bfly": "lane ^ b", "idx": "(lane & group) | (b & ~group)"}
    source = (sources | {"down": "lane + b", "up": "lane - b"})[how]
    return f"""u64 values[32]; EACH_LANE(~0u) values[lane] = R(1);
        EACH_LANE(lanes) {{
            int b = R(2) & 31, group = R(3) >> 8 & 31, edge = (lane & group) | (R(3) & 31 & ~group);
            int source = {source};
            R(0) = (u32)values[source {">=" if how == "up" else "<="} edge ? source : lane];
        }}"""


def reduce(spelling):
    (kind,), how = spelling.types, spelling.modifiers[1]
    step = {"min": "a < b ? a : b", "max": "a > b ? a : b"}.get(how) or f"a {OPERATORS[how]} b"
    word = kind.replace("b", "u")
    return f"""{word} a = 0; int count = 0;
        EACH_LANE(lanes) {{ {word} b = {get(kind, 1)}; a = count++ ? ({step}) : b; }}
        EACH_LANE(lanes) R(0) = a;"""


def matrix(spelling):
    """Eight lanes give the rows of each 8x8 matrix, and every lane has two of its 16-bit values."""
    count, loads = spelling.count("x"), spelling.operation == "ldmatrix"
    row, column = "lane / 4", "lane % 4 * 2 + half"
    row, column = (column, row) if "trans" in spelling.modifiers else (row, column)
    own = f"((u16 *)&R({int(not loads)} + k))[half]"
    return f"""u64 rows[32];
        EACH_LANE(~0u) rows[lane] = R({count if loads else 0}) + instruction->offset;
        for (int k = 0; k < {count}; k++) EACH_LANE(lanes) for (int half = 0; half < 2; half++) {{
            u16 *at = (u16 *)warp->in_shared(warp, instruction, rows[k * 8 + {row}], 16) + {column};
            {f"{own} = *at;" if loads else f"*at = {own};"}
        }}"""


OF_A_LANE = {
    "ld": memory,
    "st": memory,
    "atom": atomic,
    "mov": move,
    "cvt": convert,
    "setp": compare,
}
OF_A_WARP = {"shfl": shuffle, "redux": reduce, "ldmatrix": matrix, "stmatrix": matrix}


def body(spelling):
    operation = spelling.operation
    assert not {"rz", "rm", "rp", "cc"} & {*spelling.modifiers}, spelling
    if operation in ("bar", "fence", "membar"):  # The machine runs one warp at a time.
        return ""
    if operation in OF_A_WARP:
        return OF_A_WARP[operation](spelling)
    statement = STATEMENTS.get(operation) or OF_A_LANE.get(operation, arithmetic)(spelling)
    return f"EACH_LANE(lanes) {{ {statement} }}"
