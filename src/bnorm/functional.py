"""The operator: `forward`, `backward` and `infer`."""

from collections.abc import Iterable

import numpy as np

from bnorm.arrays.base import Array, Form
from bnorm.arrays.changes import has_changed, stamp
from bnorm.call import prepared
from bnorm.call.check import gradient_names, refuse_gradients
from bnorm.call.context import Context
from bnorm.call.prepared import prepare
from bnorm.definition import batching, statistics
from bnorm.definition.activations import Spelled
from bnorm.definition.layout import Axis
from bnorm.definition.operands import GradientMask, Grads
from bnorm.errors import BadTypeError, InputChangedError

_EVERYTHING = GradientMask()


class Saved:
    """What `backward` needs from one `forward`.

    It refers to x, and to the residual if there was an activation, so leave those unchanged.
    """

    __slots__ = ("_call", "_context", "_residual", "_stamps", "_x")

    def __init__(self, context: Context, x: Array, residual: Array) -> None:
        self._context, self._call, self._x = context, context.call, x
        self._residual = (
            None if residual is None or not context.call.problem.activation else residual
        )
        self._stamps = stamp(x), None if self._residual is None else stamp(residual)

    def _row(self, row: int) -> Array:
        layout = self._call.layout
        form = Form(layout.channel_shape, layout.channel_strides, "float64")
        return self._call.library.view(self._context.stats[row], form)

    @property
    def mean(self) -> Array:
        return self._row(statistics.MEAN)

    @property
    def var(self) -> Array:
        """The batch's biased variance, or the stored one if that was given."""
        return self._row(statistics.VAR)

    @property
    def invstd(self) -> Array:
        return self._row(statistics.INVSTD)

    @property
    def count(self) -> int:
        """The number of values in each channel.

        With a mask on a GPU, asking waits for the device.
        """
        problem = self._call.problem
        if problem.masked and problem.channels:
            return int(self._context.stats[statistics.COUNT, 0])
        return problem.count

    @property
    def backend(self) -> str:
        return str(self._context.backend)

    def __repr__(self) -> str:
        return f"<bnorm.Saved: {self._call.problem}, on {self.backend}>"


def forward(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    mean: Array = None,
    var: Array = None,
    axis: Axis = 1,
    eps: float = 1e-5,
    activation: Spelled = None,
    residual: Array = None,
    mask: Array = None,
    ghost: int | None = None,
    out: Array = None,
    backend: str | None = None,
) -> tuple[Array, Saved]:
    """Normalize x for training.

    y = activation((x - mean) / sqrt(var + eps) * weight + bias + residual)

    Args:
        x: An array or a tensor of any rank, in float32, float64, float16 or bfloat16.
        weight, bias: One value for each channel, or None.
        mean, var: Stored statistics, which `backward` treats as constants. Without them the batch's
            own are used.
        axis: The channel axis, or a tuple of adjacent axes.
        eps: It is added to the variance.
        activation: None, a name such as "relu", or ("leaky_relu", slope).
        residual: An array like x, which is added before the activation.
        mask: Booleans in the shape of x without the channel axis. Only the true positions count,
            and y is 0 at the others.
        ghost: If it is given, each run of so many samples has its own statistics.
        out: An array like x, to write y into.
        backend: The name of a back end on which the call must run.

    Returns:
        y, with the kind, dtype and memory order of x, and the `Saved` that `backward` needs.

    Raises:
        bnorm.Error: If an argument is bad. Nothing has then been written.
        bnorm.UnsupportedError: If no back end that may be used can serve the call.
    """
    if type(x) is not np.ndarray or residual is not None:
        refuse_gradients(x, weight, bias, residual)
    batch_options = None if mask is None and ghost is None else batching.of(mask, ghost)
    options = axis, eps, activation, backend, batch_options
    known, arrays = prepare("forward", (x, weight, bias, mean, var, residual), options, None, out)
    y, context = known.forward(arrays)
    return y, Saved(context, x, residual)


def infer(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    mean: Array,
    var: Array,
    axis: Axis = 1,
    eps: float = 1e-5,
    activation: Spelled = None,
    residual: Array = None,
    mask: Array = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Normalize x by stored statistics, and save nothing for a backward.

    Args:
        x: An array or a tensor of any rank, in float32, float64, float16 or bfloat16.
        weight, bias: One value for each channel, or None.
        mean, var: The stored statistics.
        axis: The channel axis, or a tuple of adjacent axes.
        eps: It is added to the variance.
        activation: None, a name such as "relu", or ("leaky_relu", slope).
        residual: An array like x, which is added before the activation.
        mask: Booleans in the shape of x without the channel axis. Only the true positions count,
            and y is 0 at the others.
        out: An array like x, to write y into. It may be x or the residual.
        backend: The name of a back end on which the call must run.

    Returns:
        y, with the kind, dtype and memory order of x.

    Raises:
        bnorm.Error: If an argument is bad. Nothing has then been written.
        bnorm.UnsupportedError: If no back end that may be used can serve the call.
    """
    if type(x) is not np.ndarray or residual is not None:
        refuse_gradients(x, weight, bias, residual)
    options = axis, eps, activation, backend, None if mask is None else batching.of(mask)
    known, arrays = prepare("infer", (x, weight, bias, mean, var, residual), options, None, out)
    return known.infer(arrays)


def backward(
    dy: Array,
    saved: Saved,
    *,
    needs: Iterable[str] | None = None,
    out: Grads | None = None,
    accumulate: bool | Iterable[str] = False,
) -> Grads:
    """Compute the gradients of one call of `forward`.

    Args:
        dy: The gradient of its y.
        saved: Its second result.
        needs: The names of the wanted gradients, among "x", "weight", "bias" and "residual". By
            default all are wanted.
        out: A `Grads` with arrays to write them into.
        accumulate: True to add into all of those arrays, or the names of the ones to add into.

    Returns:
        A `Grads`. A gradient that is not wanted, or whose input `forward` did not have, is None.

    Raises:
        bnorm.Error: If an argument is bad, or x or the residual has changed since `forward`.
        bnorm.UnsupportedError: If no back end that may be used can serve the call.
    """
    if not isinstance(saved, Saved):
        raise BadTypeError(f"saved is of type {type(saved).__name__}; pass forward's second result")
    if out is not None and not isinstance(out, Grads):
        raise BadTypeError(f"out is of type {type(out).__name__}; pass bnorm.Grads(x=...)")
    of_x, of_residual = saved._stamps
    if has_changed(saved._x, of_x) or (
        of_residual is not None and has_changed(saved._residual, of_residual)
    ):
        raise InputChangedError(
            "x or the residual was changed in place after forward, and backward needs the values "
            "that it had; give forward a copy"
        )
    wanted = _EVERYTHING
    if needs is not None or accumulate is not False:
        wanted = GradientMask(
            None if needs is None else gradient_names(needs, "needs"),
            accumulate if type(accumulate) is bool else gradient_names(accumulate, "accumulate"),
        )
    given = saved._context, saved._x, dy, saved._residual, wanted, None, out or ()
    return Grads._make(prepared.backward(*given))
