"""A problem as the command line gives it: a shape with options, a file, or an ONNX node."""

import math
import re
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import typer

from bnorm import inspection
from bnorm.arrays import NUMPY, Info
from bnorm.arrays.base import ITEMSIZES, Form
from bnorm.arrays.numpy_arrays import dtype_name, dtype_named
from bnorm.cli import files
from bnorm.definition.activations import TABLE
from bnorm.definition.description import Call
from bnorm.definition.layout import dense_strides
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.problem import Problem
from bnorm.dispatch.probe import Probe
from bnorm.errors import BadTypeError, BadValueError, Error
from bnorm.host import process

if TYPE_CHECKING:
    from bnorm.onnx.importer import Node

Source = Annotated[
    str,
    typer.Argument(
        metavar="PROBLEM",
        help="A shape as NxCxHxW, such as 32x64x56x56, a .npy file or a sparse .npz file.",
    ),
]
Dtype = Annotated[
    str | None, typer.Option(help="f32, f64, f16 or bf16. Default: f32, or the file's.")
]
LayoutName = Annotated[
    str | None,
    typer.Option(
        "--layout", help="nchw or nhwc: a shape's order in memory, or the order of a file's axes."
    ),
]
AxisText = Annotated[
    str | None, typer.Option("--axis", help="The channel axis, or several as 1,2,3.")
]
Eps = Annotated[float, typer.Option(help="Added to the variance.")]
Activation = Annotated[str | None, typer.Option(help=f"One of {', '.join(TABLE)}.")]
Residual = Annotated[bool, typer.Option("--residual", help="Add a residual before the activation.")]
Frozen = Annotated[bool, typer.Option("--frozen", help="Train with stored statistics.")]
Threads = Annotated[int | None, typer.Option(help="Default: all that may be used.")]
Device = Annotated[str, typer.Option(help="cpu or cuda.")]

_SHAPE = re.compile(r"(?:torch\.Size\()?[(\[]?\s*+\d++(\s*+[x×X*,]?\s*+\d++)*+[\s,]*+[)\]]{0,2}")  # noqa: RUF001


class Input(NamedTuple):
    info: Info
    axis: int | tuple[int, ...]
    file: Any  # This is the array or the sparse matrix, if a file was given.
    typed: str  # This is the problem as the user wrote it.

    def call(self, op: str, options: Options, residual: bool, frozen: bool) -> Call:
        stored = True if frozen else None
        inputs = Inputs(self.info, True, True, stored, stored, residual or None)
        return inspection.describe_call(op, inputs, options._replace(axis=self.axis))

    def require_memory(self) -> None:
        size = math.prod(self.info.shape)
        if size == 0:
            raise BadValueError(f"the shape {self.info.shape} has no values to measure")
        needed = Probe.nbytes(Problem("forward", size, 1, 1, self.info.dtype))
        if (free := process.free_memory()) is not None and needed > free:
            raise BadValueError(
                f"the shape {self.info.shape} needs about {needed / 1e9:,.1f} GB of memory "
                f"with its float64 check, and {free / 1e9:,.1f} GB is free; try a smaller one"
            )


def _axis(text: str | None, default: int) -> int | tuple[int, ...]:
    try:
        axes = (default,) if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise BadValueError(f"--axis is {text!r}; use an integer, or several as 1,2,3") from None
    return axes[0] if len(axes) == 1 else axes


def _may_group_digits(shape: str) -> bool:
    """Whether a sign may part thousands: it is before three digits, and is unlike another sign."""
    parts = re.findall(r"(?<=\d)(\D+)(\d+)", shape)
    has_unlike_signs = len({sign for sign, _ in parts}) > 1
    return any(
        sign in (",", " ") and len(digits) == 3 and (has_unlike_signs or digits.startswith("0"))
        for sign, digits in parts
    )


def read(
    source: str, dtype: str | None, layout: str | None, axis: str | None, device: str = "cpu"
) -> Input:
    if _SHAPE.fullmatch(source.strip()):
        if re.search(r"\d{31}", source):
            raise BadValueError("the shape has a dimension of more than 30 digits")
        if _may_group_digits(source):
            raise BadValueError(
                f"the shape {source} is ambiguous; write its numbers without separators of "
                "thousands, and one kind of sign between them, as in 1024x16"
            )
        shape = tuple(map(int, re.findall(r"\d+", source)))
        return Input(
            inspection.described(shape, dtype, layout, device), _axis(axis, 1), None, source.strip()
        )

    file = files.load(source)
    if file.dtype.kind not in "fiub" and not (
        file.dtype == "V2" and dtype and dtype_name(dtype) == "bfloat16"
    ):
        hint = "; if it is bfloat16, say --dtype bf16" if file.dtype == "V2" else ""
        raise BadTypeError(
            f"{source} has dtype {file.dtype}, which is not a real number type{hint}"
        )
    if file.dtype == "V2":  # how numpy.save writes bfloat16
        file = file.view(dtype_named("bfloat16"))
    if dtype is None and file.dtype.name not in ITEMSIZES:
        raise BadTypeError(f"{source} has dtype {file.dtype}; add --dtype f32 to convert it")
    info = inspection.described(file.shape, dtype or file.dtype.name, None, device)
    if not isinstance(file, np.ndarray):
        info = info._replace(strides=(0,) * file.ndim, sparse=True)
    elif not file.flags.c_contiguous:
        info = info._replace(strides=dense_strides(file.shape, range(file.ndim)[::-1]))
    axes = _axis(axis, -1 if inspection.is_channels_last(layout) else 1)
    return Input(info, axes, file, f"{source} ({'x'.join(map(str, file.shape))})")


def activation_named(text: str | None) -> str | None:
    """Take a name as any framework spells it, such as LeakyReLU, and None for no activation."""
    names: dict[str, str | None] = {name.replace("_", ""): name for name in TABLE}
    names |= {"swish": "silu", "none": None, "identity": None, "": None}
    return names.get(re.sub(r"[\s_-]", "", (text or "").lower()), text)


def onnx_nodes(path: str) -> list["Node"]:
    try:
        from bnorm.onnx import importer
    except ModuleNotFoundError as error:
        raise Error(str(error)) from error
    return importer.nodes(path)


def of_node(node: "Node", device: str = "cpu") -> Input:
    """A dimension that is not fixed counts as 1, and an input with no type as float32."""
    channels = node.layer.running_var.shape if node.layer else (1,)
    shape = [n if isinstance(n, int) else 1 for n in node.shape or (1, *channels)]
    shape = [*shape, 1] if len(shape) == 1 else shape
    info, axes = inspection.described(shape, node.dtype, None, device), range(1, 1 + len(channels))
    return Input(info, tuple(axes), None, "x".join(map(str, shape)))


def tensor(info: Info, values: np.ndarray) -> np.ndarray:
    """Return the values in a dense array of the described form."""
    strides = dense_strides(info.shape, range(len(info.shape))) if info.sparse else info.strides
    array = NUMPY.allocator(Form(info.shape, strides, info.dtype), "cpu")(None)
    NUMPY.copy(array, values)
    return np.asarray(array)
