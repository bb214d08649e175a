"""Batch normalization in float64, sharing no code with bnorm, and the one tolerance policy."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
from scipy.special import ndtr

BF16 = ml_dtypes.bfloat16
DTYPES = [np.float32, np.float64, np.float16, BF16]
# y against max(1, |y|), the variance relative, gradients in relative L2. Half y is within 1 ulp.
LIMITS = {
    "float32": (1e-5, 1e-5, 1e-4),
    "float64": (1e-9, 1e-9, 1e-9),
    "float16": (None, 1e-5, 1e-2),
    "bfloat16": (None, 1e-5, 1e-2),
}


KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hardswish": [-3, 3]}


def name_of(activation):
    return activation[0] if isinstance(activation, tuple) else activation


def wide(array):
    return None if array is None else np.array(array, np.float64)


@np.errstate(all="ignore")
def oracle(
    x,
    weight=None,
    bias=None,
    *,
    dy=None,
    mean=None,
    var=None,
    axis=1,
    eps=1e-5,
    activation=None,
    residual=None,
):
    x = wide(x)
    axes = [a % x.ndim for a in np.atleast_1d(axis)]
    others = tuple(a for a in range(x.ndim) if a not in axes)
    kept = [n if a in axes else 1 for a, n in enumerate(x.shape)]
    channel_shape = [x.shape[a] for a in axes]
    count = x.size // max(np.prod(kept), 1)

    def total(values):
        moved = np.moveaxis(values, axes, range(len(axes))).reshape(np.prod(kept), count)
        return np.ascontiguousarray(moved).sum(axis=1).reshape(kept)

    w = 1.0 if weight is None else wide(weight).reshape(kept)
    b = 0.0 if bias is None else wide(bias).reshape(kept)
    frozen = mean is not None
    if frozen:
        mean, var = wide(mean).reshape(kept), wide(var).reshape(kept)
    else:
        first = x[tuple(slice(0, 1) if a in others else slice(None) for a in range(x.ndim))]
        mean = first + total(x - first) / count
        var = total((x - mean) ** 2) / count
    invstd = 1 / np.sqrt(var + eps)
    xhat = (x - mean) * invstd
    z = xhat * w + b + (0.0 if residual is None else wide(residual))
    if activation == "silu":
        s = 1 / (1 + np.exp(-z))
        y, slope = z * s, s + z * s * (1 - s)
    elif activation == "gelu":
        y, slope = z * ndtr(z), ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    elif activation == "hardswish":
        y, slope = z * np.clip(z + 3, 0, 6) / 6, np.select([z <= -3, z >= 3], [0, 1], z / 3 + 0.5)
    elif name_of(activation) == "leaky_relu":
        slope = np.where(z > 0, 1, 0.01 if activation == "leaky_relu" else activation[1])
        y = z * slope
    elif activation:
        top = 6 if activation == "relu6" else np.inf
        y, slope = np.clip(z, 0, top), ~((z <= 0) | (z >= top))
    else:
        y, slope = z, 1.0
    result = SimpleNamespace(
        y=y, z=z, mean=mean.reshape(channel_shape), var=var.reshape(channel_shape)
    )
    if dy is not None:
        g = wide(dy) * slope
        dbias, dweight = total(g), total(g * xhat)
        result.grads = {
            "x": w * invstd * (g if frozen else g - dbias / count - xhat * dweight / count),
            "weight": None if weight is None else dweight.reshape(channel_shape),
            "bias": None if bias is None else dbias.reshape(channel_shape),
            "residual": None if residual is None else g,
        }
        # The size of the terms in each gradient, for tests in which they may cancel entirely.
        sizes = g * w * invstd, total((g * xhat) ** 2) ** 0.5, total(g * g) ** 0.5, g
        result.terms = dict(zip(result.grads, map(np.linalg.norm, sizes), strict=True))
    return result


def varied_oracle(x, weight, bias, *, dy, mask=None, ghost=None, renorm=None, axis=1, **options):
    """The plain oracle on each run's true positions. `renorm` is (mean, var, rmax, dmax)."""
    residual = options.pop("residual", None)
    x, dy, added = (
        np.moveaxis(wide(a), axis, -1) for a in (x, dy, x if residual is None else residual)
    )
    mask = np.ones(x.shape[:-1], bool) if mask is None else mask
    (y, dx, g), dweight, dbias = np.zeros((3, *x.shape)), 0, 0
    for start in range(0, len(x), ghost or len(x)):
        chosen = np.zeros_like(mask)
        chosen[start : start + (ghost or len(x))] = True
        if not (chosen := chosen & mask).any():
            continue
        r, d, eps = 1, 0, options.get("eps", 1e-5)
        if renorm:
            own, sigma = oracle(x[chosen]), np.sqrt(renorm[1] + eps)
            r = np.clip(np.sqrt(own.var + eps) / sigma, 1 / renorm[2], renorm[2])
            d = np.clip((own.mean - renorm[0]) / sigma, -renorm[3], renorm[3])
        given = {"dy": dy[chosen], "residual": None if residual is None else added[chosen]}
        run = oracle(x[chosen], wide(weight) * r, wide(weight) * d + bias, **given, **options)
        y[chosen], dx[chosen] = run.y, run.grads["x"]
        g[chosen] = 0 if residual is None else run.grads["residual"]
        dweight = dweight + r * run.grads["weight"] + d * run.grads["bias"]
        dbias = dbias + run.grads["bias"]
    whole = oracle(x[mask], **{name: options.get(name) for name in ("mean", "var")})
    y, dx, g = (np.moveaxis(each, -1, axis) for each in (y, dx, g))
    grads = {"x": dx, "weight": dweight, "bias": dbias, "residual": None if residual is None else g}
    return SimpleNamespace(y=y, mean=whole.mean, var=whole.var, grads=grads)


def away_from_kinks(dy, x, *parameters, **options):
    """dy with zeros where rounding may put z on either side of a kink. No side is wrong there."""
    if kinks := KINKS.get(name_of(options.get("activation"))):
        z = oracle(x, *parameters, **options).z
        dy = dy.copy(order="K")
        for kink in kinks:
            dy[np.abs(z - kink) < 1e-4] = 0
    return dy


def assert_y(got, want):
    assert got.shape == want.shape
    size, limit = np.maximum(np.abs(want), 1), LIMITS[got.dtype.name][0]
    if limit is None:
        size, limit = 2 ** np.floor(np.log2(size)), float(ml_dtypes.finfo(got.dtype).eps)
    assert np.max(np.abs(wide(got) - want) / size, initial=0) <= limit


def assert_gradient(got, want, dtype, floor=0.0):
    if want is None:
        assert got is None
        return
    assert got.shape == want.shape
    limit = max(LIMITS[np.dtype(dtype).name][2], LIMITS[got.dtype.name][2])
    assert np.linalg.norm(wide(got) - want) <= limit * max(np.linalg.norm(want), floor)


def assert_matches(got, want, cancelling=False):
    """`cancelling`: a few values a channel may leave a gradient that is only rounding."""
    dtype = got.y.dtype
    assert_y(got.y, want.y)
    limit = LIMITS[dtype.name][1]
    np.testing.assert_allclose(got.var, want.var, rtol=limit, atol=0)
    assert np.all(np.abs(got.mean - want.mean) <= limit * want.var**0.5 + 1e-15 * np.abs(want.mean))
    for name, expected in getattr(want, "grads", {}).items():
        floor = 0.02 * want.terms[name] if cancelling else 0.0
        assert_gradient(getattr(got.grads, name), expected, dtype, floor)
