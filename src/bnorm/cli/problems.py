"""A problem as the command line gives it: a shape with options, or a `.npy` file."""

import math
import os
import re
from typing import Annotated, NamedTuple

import numpy as np
import typer

from bnorm import inspection
from bnorm.arrays import NUMPY, Info
from bnorm.arrays.base import ITEMSIZES, Form
from bnorm.arrays.numpy_arrays import dtype_name, dtype_named
from bnorm.definition.activations import TABLE
from bnorm.definition.description import Call
from bnorm.definition.layout import dense_strides
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.problem import Problem
from bnorm.dispatch.trial import Trial
from bnorm.errors import BadTypeError, BadValueError
from bnorm.host import process

Source = Annotated[
    str,
    typer.Argument(
        metavar="PROBLEM", help="A shape as NxCxHxW, such as 32x64x56x56, or a .npy file."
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
    file: np.ndarray | None

    def call(self, op: str, options: Options, residual: bool, frozen: bool) -> Call:
        stored = True if frozen else None
        inputs = Inputs(self.info, True, True, stored, stored, residual or None)
        return inspection.describe_call(op, inputs, options._replace(axis=self.axis))

    def require_memory(self) -> None:
        size = math.prod(self.info.shape)
        if size == 0:
            raise BadValueError(f"the shape {self.info.shape} has no values to measure")
        needed = Trial.nbytes(Problem("forward", size, 1, 1, self.info.dtype))
        if (free := process.free_memory()) is not None and needed > free:
            raise BadValueError(
                f"the shape {self.info.shape} needs about {needed / 1e9:,.1f} GB of memory "
                f"with its float64 check, and {free / 1e9:,.1f} GB is free; try a smaller one"
            )


def _open(path: str) -> np.ndarray:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise BadValueError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            if file.read(6) != np.lib.format.MAGIC_PREFIX:
                raise BadValueError(f"{path} is not a .npy file; write one with numpy.save")
        # Mapped, so that its size is known before it is read and nothing is ever unpickled.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except FileNotFoundError:
        raise BadValueError(f"{path} is neither a file nor a shape such as 32x64x56x56") from None
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror or error}") from error
    except BadValueError:
        raise
    except Exception as error:  # NumPy's header parser lets several kinds through
        if "Python objects" in str(error):
            raise BadValueError(
                f"{path} holds pickled objects; save a plain float array"
            ) from error
        raise BadValueError(
            f"{path} is truncated or damaged: {str(error).partition(chr(10))[0]}"
        ) from error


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
        return Input(inspection.described(shape, dtype, layout, device), _axis(axis, 1), None)

    file = _open(source)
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
    if not file.flags.c_contiguous:
        info = info._replace(strides=dense_strides(file.shape, range(file.ndim)[::-1]))
    return Input(info, _axis(axis, -1 if inspection.is_channels_last(layout) else 1), file)


def tensor(info: Info, values: np.ndarray) -> np.ndarray:
    """The values in an array of the described form."""
    array = NUMPY.allocator(Form(info.shape, info.strides, info.dtype), "cpu")(None)
    NUMPY.copy(array, values)
    return np.asarray(array)
