"""Compile for a GPU, without one, the kernels that some problems launch. Prints their names."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from bnorm.arrays import NUMPY
from bnorm.arrays.base import Form
from bnorm.backend.triton import launch
from bnorm.definition.activations import parse
from bnorm.definition.operands import Grads, Inputs, Upstream
from bnorm.definition.problem import Problem

NAMES = {"float32": "*fp32", "float64": "*fp64", "float16": "*fp16", "bfloat16": "*bf16"}
PROBLEMS = [
    Problem("forward", 32, 64, 3136, "float32", weight="float32", bias="float64"),
    Problem(
        "forward",
        100352,
        65,
        1,
        "float16",
        activation=parse("relu"),
        residual=True,
        weight="float16",
    ),
    Problem(
        "forward", 1, 1, 49, "bfloat16", activation=parse("silu"), residual=True, bias="bfloat16"
    ),
    Problem(
        "forward",
        2**31,
        3,
        1,
        "bfloat16",
        activation=parse("relu6"),
        frozen=True,
        mean="float32",
        var="float16",
    ),
    Problem(
        "forward",
        4,
        2,
        2**31,
        "float16",
        activation=parse("relu"),
        residual=True,
        gated=True,
        weight="float32",
        accumulate=frozenset(["x", "weight", "residual"]),
    ),
    *(
        Problem("forward", 32, 64, 3136, "float32", weight="float32", activation=parse(name))
        for name in ("leaky_relu", "hardswish", "gelu")
    ),
]


def compile_instead(kernel, programs, *arrays, **scalars):
    """Types and specialises the arguments as a launch does: None and 1 become constants."""
    signature, constants, aligned = {}, {}, {}
    values = dict(zip(kernel.arg_names, arrays, strict=False)) | scalars
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        if hasattr(value, "dtype"):
            signature[name], aligned[(index,)] = NAMES[value.dtype.name], [["tt.divisibility", 16]]
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif (
            parameter.is_constexpr
            or value is None
            or (value == 1 and not parameter.do_not_specialize)
        ):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = "i32" if value < 2**31 else "i64"
            if value % 16 == 0 and not parameter.do_not_specialize:
                aligned[(index,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=launch.OPTIONS
    )
    assert compiled.asm["cubin"]
    assert "atom." not in compiled.asm["ptx"]
    print(kernel.__name__, "ld.global.v4" in compiled.asm["ptx"])


def array(dtype):
    return dtype and NUMPY.allocator(Form((1,), (1,), dtype), "cpu")(None)


launch.queue = compile_instead
for problem in PROBLEMS:
    x, stats = array(problem.dtype), array("float64")
    residual = x if problem.residual else None
    per_channel = [
        array(dtype) for dtype in (problem.weight, problem.bias, problem.mean, problem.var)
    ]
    inputs = Inputs(x, *per_channel, residual)
    launch.prepare(problem, NUMPY, True).forward(inputs, x, residual, stats)
    backward = launch.prepare(problem.backward("triton"), NUMPY, True)
    backward.backward(Upstream(x, x, residual, stats), Grads(x, *per_channel[:2], residual))
