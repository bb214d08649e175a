"""`bnorm compare`."""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import bnorm
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.backend import registry
from bnorm.backend.native.copying import copiers
from bnorm.cli import output, problems
from bnorm.definition.operands import Options
from bnorm.definition.problem import Problem
from bnorm.errors import BadValueError
from bnorm.host.timing import interleaved_medians

_ROUNDS = 7


class Row(NamedTuple):
    backend: str
    y_error: float | None = None  # the largest, against max(1, |y|)
    dx_error: float | None = None  # relative L2
    seconds: float | None = None
    of_copy: float | None = None  # speed, as a share of a plain copy's
    reasons: list[str] | None = None
    nan_results: int = 0  # The NaNs in y. The errors leave out those that the reference has too.


def _run(op: str, arrays: dict[str, Any], backend: str, options: dict[str, Any]) -> tuple[Any, Any]:
    arrays = dict(arrays)
    dy = arrays.pop("dy")
    if op == "infer":
        return bnorm.infer(**arrays, backend=backend, **options), None
    y, saved = bnorm.forward(**arrays, backend=backend, **options)
    return y, bnorm.backward(dy, saved).x if op == "train" else None


def _dense(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.toarray()


def _arrays(given: problems.Input, op: str, residual: bool) -> dict[str, Any]:
    random = np.random.default_rng(0)

    def noise() -> np.ndarray:
        return problems.tensor(given.info, random.standard_normal(given.info.shape, np.float32))

    if given.info.sparse:
        if given.info.dtype not in ("float32", "float64"):
            raise BadValueError("SciPy's sparse matrices have no half types; use --dtype f32")
        x = given.file.astype(given.info.dtype)
    else:
        x = noise() if given.file is None else problems.tensor(given.info, given.file)
    saved = bnorm.forward(_dense(x), axis=given.axis, backend="reference")[1]
    kind = dtype_named("float64" if given.info.dtype == "float64" else "float32")
    weight, bias = (
        random.uniform(low, low + 1, saved.mean.shape).astype(kind) for low in (0.5, -0.5)
    )
    arrays = {"x": x, "weight": weight, "bias": bias, "dy": noise() if op == "train" else None}
    arrays["residual"] = noise() if residual else None
    return arrays | ({"mean": saved.mean, "var": saved.var} if op == "infer" else {})


@np.errstate(all="ignore")
def _errors(got: tuple[Any, Any], exact: tuple[Any, Any]) -> tuple[float, float | None]:
    def difference(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return np.where(np.isnan(values) & np.isnan(wanted), 0, np.abs(values - wanted))

    y_error = float(np.max(difference(got[0], exact[0]) / np.fmax(np.abs(exact[0]), 1)))
    if got[1] is None:
        return y_error, None
    size = float(np.linalg.norm(np.nan_to_num(exact[1]))) or 1.0
    return y_error, float(np.linalg.norm(difference(got[1], exact[1]))) / size


def _tensors_moved(op: str, problem: Problem) -> int:
    """Count the tensors that pass if each input is read once and each result written once."""
    tensors = 2 + problem.residual
    if op == "train":
        tensors += 3 + problem.residual
        if problem.residual and problem.activation:
            tensors += 1
    return tensors


def _measure(given: problems.Input, op: str, problem: Problem) -> tuple[list[Row], float]:
    options: dict[str, Any] = {
        "axis": given.axis,
        "eps": problem.eps,
        "activation": problem.activation,
    }
    arrays = _arrays(given, op, problem.residual)
    wide = {name: a if a is None else _dense(a).astype(np.float64) for name, a in arrays.items()}
    exact = _run(op, wide, "reference", options)
    del wide

    rows, sides = {}, {}
    inputs = {name: array for name, array in arrays.items() if name != "dy"}
    for name in registry.ORDER:
        # With `prefer`, unlike `backend=`, a back end that is switched off stays off.
        with bnorm.config(prefer=name):
            for step in ("forward", "backward") if op == "train" else (op,):
                decision = bnorm.explain(**inputs, op=step, **options)
                if decision.backend != name:
                    rows[name] = Row(name, reasons=decision.rejected[name])
                    break
            else:
                sides[name] = functools.partial(_run, op, arrays, name, options)
                got = sides[name]()
                nans = int(np.isnan(got[0].astype(np.float32)).sum())
                rows[name] = Row(name, *_errors(got, exact), nan_results=nans)
    del exact

    copies = copiers(problem.nbytes, problem.threads, compiled="native" in sides)
    seconds = interleaved_medians({**sides, **copies}, _ROUNDS)
    copy = min(seconds[name] for name in copies) / 2 * _tensors_moved(op, problem)
    for name in sides:
        rows[name] = rows[name]._replace(seconds=seconds[name], of_copy=copy / seconds[name])
    return list(rows.values()), copy


def compare(
    problem: problems.Source = "32x64x56x56",
    op: Annotated[
        str, typer.Option(help="train (forward and backward), forward or infer.")
    ] = "train",
    dtype: problems.Dtype = None,
    layout: problems.LayoutName = None,
    axis: problems.AxisText = None,
    eps: problems.Eps = 1e-5,
    activation: problems.Activation = None,
    residual: problems.Residual = False,
    threads: problems.Threads = None,
    json: output.Json = False,
) -> None:
    """Measure each back end's error and time.

    The error is against float64, and the time stands beside that of a plain copy.
    """
    op = op.strip().lower()
    if op not in ("train", "forward", "infer"):
        raise BadValueError(f"--op is {op!r}; use train, forward or infer")
    given = problems.read(problem, dtype, layout, axis)
    with bnorm.config(threads=threads, autotune=False):
        described = given.call(
            "infer" if op == "infer" else "forward",
            Options(eps=eps, activation=problems.activation_named(activation)),
            residual,
            False,
        ).problem
        given.require_memory()
        rows, copy = _measure(given, op, described)
    title = str(described).replace("forward", "forward and backward" if op == "train" else op, 1)
    if json:
        output.print_json({"problem": title, "copy_seconds": copy, "backends": rows})
        return

    def cell(value: float | None, style: str, scale: float = 1) -> str:
        return "-" if value is None else format(value * scale, style)

    ran = sorted((row for row in rows if row.seconds is not None), key=lambda row: row.seconds or 0)
    seconds = {row.backend: row.seconds or 0.0 for row in ran}
    output.say(f"{given.typed}: {output.verdict(seconds) if ran else 'no back end serves it'}.")
    output.say(f"It is the {title}.")
    print()
    bars = output.bars(seconds) if ran else {}
    output.print_table(
        ("back end", "y error", "dx error", "copy's speed", "ms", "time"),
        (
            (
                r.backend,
                cell(r.y_error, ".1e"),
                cell(r.dx_error, ".1e"),
                cell(r.of_copy, ".0%"),
                cell(r.seconds, ".3f", 1e3),
                bars[r.backend],
            )
            for r in ran
        ),
    )
    print()
    output.say(f"A plain copy of the same bytes takes {copy * 1e3:.3f} ms.")
    if spoilt := [f"{row.nan_results:,} on {row.backend}" for row in rows if row.nan_results]:
        output.say(
            f"The results are NaN in some values of y: {', '.join(spoilt)}. "
            "A NaN or an infinity in x spoils its channel; the errors are those of the rest."
        )
    for row in rows:
        if row.reasons:
            output.say(f"{row.backend} did not run: {'; '.join(row.reasons)}", later="  ")
