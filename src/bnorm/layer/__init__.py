"""The stateful layer: parameters, running statistics, and what the last call left for backward."""

import copy
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from bnorm import arrays, settings
from bnorm.arrays import Array
from bnorm.arrays.base import ITEMSIZES
from bnorm.arrays.numpy_arrays import dtype_name, dtype_named
from bnorm.call import check
from bnorm.definition import activations, batching, conventions
from bnorm.definition.conventions import FROM_CONVENTION
from bnorm.definition.layout import Axis
from bnorm.definition.operands import Grads, Inputs, Options
from bnorm.errors import BadTypeError, BadValueError
from bnorm.layer import state as layer_state
from bnorm.layer import steps
from bnorm.layer.fields import Layer

_OPTIONS = ("activation", "backend", "ghost", "renorm", *layer_state.FLAGS)


def _channel_shape(channels: object) -> tuple[int, ...]:
    sizes = tuple(channels) if isinstance(channels, tuple | list) else (channels,)
    advice = f"channels is {channels!r}; use a positive integer, or a tuple of them"
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in sizes):
        raise BadTypeError(advice)
    if not sizes or min(sizes) < 1:
        raise BadValueError(advice)
    return tuple(map(int, sizes))


class BatchNorm(Layer):
    """Batch normalization with parameters and running statistics, by one framework's rules.

    `eps`, `momentum` and `axis` default to the convention's, and `momentum` is read in its sense.
    `channels` may be a shape, for per-activation mode. `scale=False` and `center=False` leave out
    the weight and the bias, which have type `dtype`. The running statistics are float64.
    An update that would store NaN or infinity is left out, unless `skip_nonfinite` is False.

    From MXNet: `fix_gamma` (on for "mxnet") makes the weight act as 1 with a zero gradient, and
    `use_global_stats` uses the running statistics in training too.

    From Deeplearning4j: `decay` is the weight of the old running value. `gamma` and `beta` are the
    starting values, which `lock_gamma_beta` makes constants. `use_log_std` exports the variance as
    log10 of the deviation, and `deferred` leaves updates to `take_delta` and `apply_delta`; both
    are on for "dl4j". Until a delta is taken, inference and `state_dict` count it in.

    In training, `ghost` gives each run of so many samples its own statistics, and
    `renorm=(rmax, dmax)` is batch renormalization. Both may be changed between calls.
    """

    def __init__(
        self,
        channels: int | tuple[int, ...],
        convention: str = "torch",
        *,
        eps: float | None = None,
        momentum: float | None = FROM_CONVENTION,
        axis: Axis | None = None,
        activation: activations.Spelled = None,
        scale: bool = True,
        center: bool = True,
        dtype: Any = "float32",
        backend: str | None = None,
        fix_gamma: bool | None = None,
        use_global_stats: bool = False,
        decay: float | None = None,
        gamma: float = 1.0,
        beta: float = 0.0,
        lock_gamma_beta: bool = False,
        use_log_std: bool | None = None,
        deferred: bool | None = None,
        ghost: int | None = None,
        renorm: tuple[float, float] | None = None,
        skip_nonfinite: bool = True,
    ) -> None:
        rule, shape = conventions.named(convention), _channel_shape(channels)
        if decay is not None:
            if momentum is not FROM_CONVENTION:
                raise BadValueError(f"both decay ({decay}) and momentum are given; give one")
            momentum = rule.translate(conventions.check_momentum(decay), conventions.named("dl4j"))
        if axis is None:
            first = 1 if rule.axis == 1 else -len(shape)
            axis = first if len(shape) == 1 else tuple(range(first, first + len(shape)))
        if dtype_name(dtype) not in ITEMSIZES:
            raise BadTypeError(f"dtype is {dtype!r}; use one of {', '.join(ITEMSIZES)}")
        activations.parse(activation)

        self.convention = rule.name
        self.eps = check.check_eps(rule.eps if eps is None else eps, frozen=True)
        self.momentum = (
            rule.momentum if momentum is FROM_CONVENTION else conventions.check_momentum(momentum)
        )
        self.axis, self.activation = axis, activation
        self.ghost, self.renorm = batching.check_ghost(ghost), batching.check_limits(renorm)
        self.backend = None if backend is None else settings.backend_name(backend, "backend")
        self.fix_gamma = rule.name == "mxnet" if fix_gamma is None else fix_gamma
        self.use_global_stats, self.lock_gamma_beta = use_global_stats, lock_gamma_beta
        self.use_log_std = rule.name == "dl4j" if use_log_std is None else use_log_std
        self.deferred = rule.name == "dl4j" if deferred is None else deferred
        self.skip_nonfinite = skip_nonfinite
        for name in layer_state.FLAGS:
            setattr(self, name, conventions.flag(getattr(self, name), name))
        scale, center = conventions.flag(scale, "scale"), conventions.flag(center, "center")

        kind = dtype_named(dtype_name(dtype))
        self.weight = np.full(shape, gamma, kind) if scale else None
        self.bias = np.full(shape, beta, kind) if center else None
        self.running_mean = np.zeros(shape)
        self.running_var = np.ones(shape)
        self.num_batches_tracked = 0
        self.training = False

        self._pending = None

    def __call__(
        self,
        x: Array,
        training: bool | None = None,
        *,
        residual: Array = None,
        mask: Array = None,
        out: Array = None,
        return_stats: bool = False,
    ) -> Array:
        """Normalize x, and in training update the running statistics.

        Args:
            x: An array or a tensor.
            training: Whether to use the batch's statistics. The default is the attribute of that
                name, which starts as False.
            residual, mask, out: As for `bnorm.forward`.
            return_stats: Whether to return the mean and the biased variance that were used, too.

        Returns:
            y, or (y, mean, var).

        Raises:
            bnorm.Error: If an argument is bad. Nothing has then been written.
        """
        training = self.training if training is None else training
        if not isinstance(training, bool | np.bool_):
            raise BadTypeError(f"training is of type {type(training).__name__}; use True or False")
        inputs = Inputs(x, None if self.fix_gamma else self.weight, self.bias, residual=residual)
        options = Options(self.axis, self.eps, self.activation, self.backend, batching.of(mask))
        step = steps.train if training and not self.use_global_stats else steps.use_stored
        check.refuse_gradients(inputs.x, inputs.weight, inputs.bias, inputs.residual)
        y, mean, var, last = step(self, inputs, options, out)
        steps.remember(self, last)
        return (y, mean, var) if return_stats else y

    def backward(
        self,
        dy: Array,
        *,
        needs: Iterable[str] | None = None,
        out: Grads | None = None,
        accumulate: bool | Iterable[str] = False,
    ) -> Grads:
        """Compute the gradients of the last call.

        Args:
            dy, needs, out, accumulate: As for `bnorm.backward`.

        Returns:
            A `bnorm.Grads`.

        Raises:
            bnorm.Error: If an argument is bad, there was no call, its input has changed, or another
                thread has called the layer since.
        """
        return steps.backward(self, dy, needs, out, accumulate)

    def take_delta(self) -> dict[str, np.ndarray]:
        """Take the deferred updates since the last take.

        Returns:
            The old values less the new, under the names of `state_dict`. Like a gradient, a delta
            is subtracted.

        Raises:
            bnorm.Error: If the layer does not defer its updates.
        """
        if not self.deferred:
            raise BadValueError("this layer updates as it goes; make it with deferred=True")
        old = layer_state.statistics(self, self.running_mean, self.running_var)
        new = layer_state.statistics(self, *self._pending) if self._pending else old
        self._pending = None
        return {name: old[name] - new[name] for name in old}

    def apply_delta(self, delta: Mapping[str, Array]) -> None:
        """Subtract a delta from the running statistics.

        Args:
            delta: What `take_delta` gave, or an average of several.

        Raises:
            bnorm.Error: If it does not fit, or would make a statistic NaN or infinite.
        """
        old = layer_state.statistics(self, self.running_mean, self.running_var)
        change = layer_state.checked(delta, {name: a.shape for name, a in old.items()}, "delta")
        with np.errstate(all="ignore"):
            new = layer_state.mean_and_var(self, {name: old[name] - change[name] for name in old})
        if self.skip_nonfinite and not np.isfinite(new).all():
            raise BadValueError("the delta would make a running statistic NaN or infinite; drop it")
        self.running_mean[...], self.running_var[...] = new

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return copies of the state, under the convention's own names."""
        return layer_state.export(self)

    def load_state_dict(self, state: Mapping[str, Array], prefix: str = "") -> None:
        """Take the parameters and the statistics from a state.

        Args:
            state: Arrays under the convention's own names.
            prefix: Only the entries whose names start with this are read.

        Raises:
            bnorm.Error: If an entry is missing, extra or misshapen. The layer is then as it was.
        """
        layer_state.restore(self, state, prefix)
        self._pending = None

    def to_convention(self, convention: str) -> Self:
        """Translate the layer to another framework's rules.

        Args:
            convention: A name such as "torch" or "keras".

        Returns:
            A copy with the same eps, axis and outputs, whose running statistics move as fast.

        Raises:
            bnorm.Error: If the name is unknown, or a deferred update is pending.
        """
        rule = conventions.named(convention)
        if self._pending is not None:
            raise BadValueError("a deferred update is pending; apply_delta(take_delta()) first")
        layer = copy.deepcopy(self)
        if rule.name != self.convention:
            layer.convention = rule.name
            layer.momentum = rule.translate(self.momentum, conventions.named(self.convention))
            layer.use_log_std = layer.deferred = rule.name == "dl4j"
            # The other framework must find in the state the values that take effect.
            layer.lock_gamma_beta = False
            if self.fix_gamma and self.weight is not None:
                layer.weight = np.ones_like(self.weight)
        layer_state.complete(layer)
        return layer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options and the state to a versioned `.npz` file.

        Args:
            path: The file. An old one stays whole until the new one is complete.

        Raises:
            bnorm.Error: If the layer could not be loaded again, or the file is read-only.
            OSError: If the file cannot be written.
        """
        layer_state.save(BatchNorm, self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a layer that `save` wrote, in this release or an earlier one.

        Args:
            path: The file.

        Returns:
            The layer.

        Raises:
            bnorm.Error: If the file is damaged, or is not a layer.
            OSError: If it cannot be opened.
        """
        return layer_state.load(cls, path)

    def memory_use(self) -> dict[str, int]:
        """Return the bytes of each thing that the layer keeps between calls, by its name.

        `saved_x` and `saved_residual` are the caller's arrays, which it keeps alive for backward.
        """
        held = {name: getattr(self, name) for name in layer_state.ARRAYS}
        held |= {"pending_update": self._pending}
        if self._last is not None:
            held |= {f"saved_{name}": value for name, value in self._last.kept.items()}
        return {name: arrays.nbytes(value) for name, value in held.items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last": None, "_threads": frozenset()}

    def __repr__(self) -> str:
        shape, usual = self.running_mean.shape, BatchNorm(1, self.convention)
        options = {name: getattr(self, name) for name in _OPTIONS}
        changed = {name: value for name, value in options.items() if value != getattr(usual, name)}
        absent = {"scale": self.weight is None, "center": self.bias is None}
        changed |= {name: False for name, is_absent in absent.items() if is_absent}
        return (
            f"BatchNorm({shape[0] if len(shape) == 1 else shape}, convention={self.convention!r}, "
            f"eps={self.eps:g}, momentum={self.momentum}, axis={self.axis}"
            f"{''.join(f', {name}={value!r}' for name, value in changed.items())})"
        )
