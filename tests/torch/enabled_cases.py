"""`enable` against stock PyTorch. `test_enable` runs these in a process for each of the two paths.

Registering cannot be undone, so they must not share a process with other tests.
"""

import contextlib
import copy
import gc
import itertools
import logging
import os
import random as dice
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import test_programs as programs
import torch
import torch.nn.functional as F
import torchscript
from torch import nn
from torch.testing import assert_close
from twins import network, same, step

import bnorm
import bnorm.torch as bt
from bnorm.backend.native import front
from bnorm.dispatch import cache
from bnorm.torch import internals
from bnorm.torch.override import tally

HAS_FRONT = os.environ["PATH_UNDER_TEST"] == "front"
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
aten = torch.ops.aten
OPERATORS = {"forward": aten.native_batch_norm, "backward": aten.native_batch_norm_backward}
STOCK = {name: internals.cpu_kernel(op.__name__) for name, op in OPERATORS.items()}
if not HAS_FRONT:
    front.why_unavailable = lambda version: "this test does without it"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def enabled():
    with bt.enable():
        tally.clear()
        cache.clear()
        yield


def calls(backend="native"):
    return sum(entry.calls for entry in bt.report() if entry.backend == backend)


def python_calls(work):
    """Count the calls of bnorm's Python functions."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(name.startswith(os.path.dirname(bnorm.__file__)) for name in files)


def test_the_report_says_which_path_serves():
    layer, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    for _ in range(3):
        step(layer, layer, x)
        F.batch_norm(x[:1], torch.zeros(3), torch.ones(3), eps=float("inf"))
    report, slow = bt.report(), 1 if HAS_FRONT else 3
    assert [(e.operation, e.backend, e.calls, e.in_python) for e in report] == [
        ("forward", "native", 3, slow),
        ("backward", "native", 3, slow),
        ("infer", None, 3, slow),
    ]
    assert "left to PyTorch: its eps is" in str(report)
    assert ("this test does without it" in " ".join(str(report).split())) != HAS_FRONT


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(3),
        lambda: nn.BatchNorm2d(3, momentum=None).bfloat16(),
        lambda: nn.BatchNorm2d(3, affine=False).eval(),
        lambda: nn.BatchNorm2d(3, track_running_stats=False).double(),
        lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
        lambda: nn.InstanceNorm2d(3),
        lambda: torchscript.script(nn.BatchNorm2d(3)),
    ],
)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_repeated_call_runs_no_python(make, order):
    layer = make()
    dtype = next(layer.parameters(), torch.ones(())).dtype
    x = torch.randn(4, 3, 5, 5, dtype=dtype).contiguous(memory_format=order).requires_grad_()

    def work():
        y = layer(x)
        y.backward(y.detach().sin())

    for _ in range(3):
        work()
    assert (python_calls(work) == 0) == HAS_FRONT
    assert calls() == 8


def draw_tensor(random, shape, dtype):
    """In any order of memory, with gaps, broadcast, and with any strides where the size is 1."""
    order, kind = list(range(len(shape))), random.random()
    if kind < 0.3 and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif kind < 0.45:
        random.shuffle(order)
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = size * random.choice([1] * 30 + [2, 0])
        size = max(size, strides[axis] * shape[axis])
        if shape[axis] == 1 and random.random() < 0.2:
            strides[axis] = random.choice([1, 7, 1000])
    offset = random.choice([0, 0, 3])
    return (torch.rand(size + offset) + 0.5).to(dtype).as_strided(shape, strides, offset)


def twin_of(value):
    if not isinstance(value, torch.Tensor):
        return value
    whole = value.as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
    return whole.clone().as_strided(value.shape, value.stride(), value.storage_offset())


def result_of(function, arguments):
    arguments = [*map(twin_of, arguments)]
    try:
        return function(*arguments), arguments
    except (RuntimeError, ValueError, IndexError) as error:
        return str(error), arguments


def check_against_stock(direction, arguments, compares_values=True):
    """Call three times, so that both the general path and the front are compared."""
    want, after = result_of(STOCK[direction], arguments)
    half = max(torch.finfo(a.dtype).eps for a in arguments[:1] if a.is_floating_point())
    limit, results = max(2e-3, 40 * half), []
    for _ in range(3):
        got, ours = result_of(OPERATORS[direction], arguments)
        if isinstance(want, str):
            assert got == want
            continue
        forms = [
            [t if t is None else (t.shape, t.stride(), t.dtype) for t in r] for r in (got, want)
        ]
        assert forms[0] == forms[1], [
            (a.shape, a.stride()) if torch.is_tensor(a) else a for a in arguments
        ]
        if compares_values:
            assert_close((got, ours), (want, after), rtol=limit, atol=limit, equal_nan=True)
        results.append(got)
    for later in results[1:]:
        assert_close(later, results[0], rtol=0, atol=0, equal_nan=True)
    return want


def check_random_call(seed):
    random = dice.Random(seed)
    torch.manual_seed(seed)
    shape = [random.choice([1, 1, 2, 3, 5, 17]) for _ in range(random.choice([2, 3, 4, 4, 4, 5]))]
    dtype, training, eps = random.choice(FLOATS), random.random() < 0.7, random.choice([0.1, 0.5])
    usual = random.choice([dtype, torch.float32]) if dtype.itemsize == 2 else dtype

    def vector(absent=0.2):
        kind = random.choice(FLOATS) if random.random() < 0.02 else usual
        return None if random.random() < absent else draw_tensor(random, shape[1:2], kind)

    x, weight, bias = draw_tensor(random, shape, dtype), vector(), vector()
    mean, var = (None, None) if training and random.random() < 0.3 else (vector(0), vector(0))
    momentum = random.choice([0.1, 0.9, 0.0, -1.0])
    # PyTorch's threads race on a statistic whose channels are all one value in memory.
    races = training and any(each is not None and 0 in each.stride() for each in (mean, var))
    arguments = [x, weight, bias, mean, var, training, momentum, eps]
    want = check_against_stock("forward", arguments, compares_values=not races)
    if isinstance(want, str):
        return
    dy, mask = draw_tensor(random, shape, dtype), [random.random() < 0.8 for _ in range(3)]
    arguments = [dy, x, weight, mean, var, *want[1:], training, eps, mask]
    # PyTorch's own values are wrong for some strides, so they are taken from dense copies.
    if isinstance(check_against_stock("backward", arguments, compares_values=False), str):
        return
    dense = [
        a.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        if torch.is_tensor(a)
        else a
        for a in arguments
    ]
    if training and x.numel() > shape[1]:  # bnorm recovers the digits that the saved ones lack.
        dense[5:7] = STOCK["forward"](dense[1], None, None, None, None, True, 0.0, eps)[1:]
    limit = max(2e-3, 40 * torch.finfo(dtype).eps)
    got, want = OPERATORS["backward"](*arguments), STOCK["backward"](*dense)
    for ours, theirs in zip(got, want, strict=True):
        if theirs is not None:
            room = limit * max(1, (x.numel() / shape[1]) ** 0.5)
            assert_close(ours.double(), theirs, rtol=limit, atol=room)


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.sweep)]
)
def test_random_calls(seeds):
    for seed in seeds:
        try:
            check_random_call(seed)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert calls() > 4 * len(seeds) > 8 * calls(None) > 0


X, ONES = torch.linspace(-2, 5, 24).reshape(4, 3, 2).sin(), torch.ones(3)
ODD = {
    "one value": [X[:1, :, :1], ONES, None, ONES, ONES, True, 0.1, 1e-5],
    "empty": [X[:0], ONES, None, ONES, ONES, True, 0.1, 1e-5],
    "empty in eval mode": [X[:0], ONES, None, ONES, ONES, False, 0.1, 1e-5],
    "no channels": [X[:, 0, 0], None, None, None, None, True, 0.1, 1e-5],
    "a mean alone": [X, None, None, ONES, None, True, 0.1, 1e-5],
    "mixed types": [X, ONES.double(), None, None, None, True, 0.1, 1e-5],
    "eps of 0": [X * 0, None, None, ONES, ONES, True, 0.1, 0.0],
    "negative eps": [X, None, None, ONES, ONES, False, 0.1, -2.0],
    "a weight of two dimensions": [X, ONES[None], None, ONES, ONES, True, 0.1, 1e-5],
    "a negative variance": [X, None, None, ONES, -ONES, False, 0.1, 1e-5],
    "an infinite variance": [X, None, ONES, ONES, ONES * torch.inf, False, 0.1, 1e-5],
    "a NaN": [X.masked_fill(X[1, 1, 1] == X, torch.nan), ONES, None, ONES, ONES, True, 0.1, 1e-5],
    "nine dimensions": [X.view(4, 3, 2, *[1] * 6), ONES, None, ONES, ONES, True, 0.1, 1e-5],
}


@pytest.mark.parametrize("case", ODD)
@pytest.mark.parametrize("switch", [bt.enable, bt.disable])
def test_odd_calls(case, switch):
    with switch():
        check_against_stock("forward", ODD[case])


def test_an_infinity_spoils_the_same_statistics():
    x, layers = X.clone(), [nn.BatchNorm1d(3), nn.BatchNorm1d(3)]
    x[2, 1, 0] = torch.inf
    outputs = [layers[0](x), bt.override.without_it(layers[1], x)]
    assert_close(*outputs, equal_nan=True)
    assert_close(
        *([layer.running_mean.isfinite(), layer.running_var] for layer in layers), equal_nan=True
    )


def test_statistics_that_share_memory():
    def run(function):
        shared = torch.arange(1.0, 7)
        function(X, None, None, torch.ones(3), torch.ones(3), True, 0.3, 1e-5)
        function(X, None, None, shared[:3], shared[:3], True, 0.3, 1e-5)
        function(X, shared[3:], None, torch.ones(3), torch.ones(3), True, 0.3, 1e-5)
        return function(X, shared[3:], None, shared[2:5], torch.ones(3), True, 0.3, 1e-5), shared

    assert_close(run(OPERATORS["forward"]), run(STOCK["forward"]))


@pytest.mark.parametrize("index", range(5))
def test_a_storage_that_was_freed(index):
    def arguments():
        return [torch.cat([each, each])[len(each) :] for each in (X, *[ONES] * 4)]

    for _ in range(2):
        OPERATORS["forward"](*arguments(), True, 0.1, 1e-5)
    freed = arguments()
    freed[index].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        OPERATORS["forward"](*freed, True, 0.1, 1e-5)
    OPERATORS["forward"](*arguments(), True, 0.1, 1e-5)
    assert calls() == 3


@pytest.mark.parametrize(
    "name", ["native_batch_norm", "nn.functional.batch_norm", "nn.functional.instance_norm"]
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_pytorchs_samples(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(each for each in op_db if each.name == name and not each.variant_test_name)

    def outcome(sample, kind):
        given = sample.transform(
            lambda t: (
                t.detach().to(kind, copy=True).requires_grad_(t.requires_grad)
                if torch.is_tensor(t)
                else t
            )
        )
        tensors = [
            t for t in (given.input, *given.args, *given.kwargs.values()) if torch.is_tensor(t)
        ]
        y, *_ = internals.leaves(info(given.input, *given.args, **given.kwargs))
        y.backward(torch.arange(y.numel()).remainder(3).reshape(y.shape).to(kind))
        found = [y, *tensors, *(t.grad for t in tensors if t.grad is not None)]
        return [t.double() for t in found], [(t.dtype, t.stride()) for t in found]

    limit = max(8 * torch.finfo(dtype).eps, 2e-4 * (dtype == torch.float32), 1e-9)
    dense = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    for sample in *dense, *(each.noncontiguous() for each in dense):
        with bt.disable():
            (want, _), (_, forms) = outcome(sample, torch.float64), outcome(sample, dtype)
        for _ in range(2):
            got, our_forms = outcome(sample, dtype)
            assert our_forms == forms
            assert_close(got, want, rtol=limit, atol=limit)
    assert calls() >= 4 * len(dense)


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 2000), marks=pytest.mark.sweep)]
)
def test_random_programs(seeds, monkeypatch):
    """Of the two models in each program, the first runs as stock and the second under `enable`."""
    outcome = programs.outcome

    def switching(model, *given):
        with bt.enable() if hasattr(model, "is_ours") else bt.disable():
            return outcome(model, *given)

    def marked(model, recompute):
        model.is_ours = True
        return model

    monkeypatch.setattr(programs, "outcome", switching)
    for seed in seeds:
        programs.check(seed, torch.float64, programs.collections.Counter(), marked)
    assert calls() > 10 * len(seeds)


def gradient_errors(x, weight, dy, forward_switch=bt.enable):
    def gradients(dtype, vector_dtype):
        leaves = [x.to(dtype, copy=True), *[weight.to(vector_dtype, copy=True) for _ in range(2)]]
        leaves = [leaf.requires_grad_() for leaf in leaves]
        if dtype == torch.float64:
            axes, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
            centred = leaves[0] - leaves[0].mean(axes, keepdim=True)
            xhat = centred / (centred.square().mean(axes, keepdim=True) + 1e-5).sqrt()
            y = xhat * leaves[1].view(shape) + leaves[2].view(shape)
        else:
            with forward_switch():
                y = F.batch_norm(leaves[0], None, None, *leaves[1:], training=True)
        return torch.autograd.grad(y, leaves, dy.to(dtype))

    want = gradients(torch.float64, torch.float64)
    pairs = (zip(gradients(x.dtype, weight.dtype), want, strict=True) for _ in range(2))
    return [float((ours - true).norm() / true.norm()) for ours, true in itertools.chain(*pairs)]


@pytest.mark.parametrize("offset", [0, 1e4, 1e6])
@pytest.mark.parametrize("shape", [(8, 19, 9, 9), (64, 3, 70, 70), (20_000, 5, 1, 1)])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_gradients_on_an_offset(offset, shape, order):
    x = (torch.randn(shape) + offset).contiguous(memory_format=order)
    dy = (torch.rand(shape) + 0.1 * (x - offset)).contiguous(memory_format=order)
    assert max(gradient_errors(x, torch.rand(shape[1]) + 0.5, dy)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_wide_vectors", [True, False])
def test_gradients_from_statistics_in_a_half_type(dtype, has_wide_vectors):
    x = (torch.randn(16, 7, 20, 20) + 100).to(dtype)
    weight = torch.rand(7).to(torch.float32 if has_wide_vectors else dtype) + 0.5
    assert max(gradient_errors(x, weight, (torch.rand_like(x) + 0.5 * (x - 100)))) < 1e-2


@pytest.mark.parametrize("scale", [1e30, 1e-25])
def test_gradients_at_the_ends_of_the_range(scale):
    x = torch.randn(8, 5, 6, 6)
    x[:, 1] = 3
    dx, dweight, *_ = gradient_errors(x * scale, torch.ones(5), torch.randn_like(x))
    assert max(dx, dweight) < 1e-4


@pytest.mark.parametrize("offset", [1e4, 1e6])
def test_gradients_after_pytorchs_own_forward(offset):
    x = torch.randn(8, 19, 9, 9) + offset
    assert max(gradient_errors(x, torch.ones(19), torch.rand_like(x), bt.disable)) < 1e-4


def test_statistics_that_are_not_the_batchs_are_used_as_given():
    saved = torch.tensor([0.5, -1, 2]), torch.tensor([2.0, 0.5, 1])
    check_against_stock("backward", [X.cos(), X, ONES, None, None, *saved, True, 1e-5, [True] * 3])
    assert calls() == 3


@pytest.mark.parametrize(
    ("settings", "backends"),
    [
        pytest.param({"prefer": "onednn"}, ["onednn", "onednn"], marks=pytest.mark.onednn),
        ({"prefer": "reference"}, ["reference", "reference"]),
        ({"disable": "native,onednn"}, [None, None]),
        ({"disable": "native:backward,onednn"}, ["native", None]),
        ({"threads": 1}, ["native", "native"]),
    ],
)
def test_settings_apply_to_a_call_that_the_front_knows(settings, backends, caplog):
    layer, x = nn.BatchNorm2d(3, track_running_stats=False), torch.randn(4, 3, 5, 5) + 1e2
    want, _ = step(layer, layer, x), step(layer, layer, x)
    tally.clear()
    with bnorm.config(**settings), caplog.at_level(logging.INFO, "bnorm"):
        same(step(layer, layer, x - 1e2), want)
    assert [entry.backend for entry in bt.report()] == backends
    assert all(f"{name:<10} runs" in caplog.text for name in backends if name)
    assert ("leaves a call" in caplog.text) == (None in backends)


def test_it_follows_the_number_of_threads(caplog):
    x, before = torch.randn(8, 16, 40, 40), torch.get_num_threads()
    try:
        with caplog.at_level(logging.INFO, "bnorm"):
            results = [torch.set_num_threads(n) or F.instance_norm(x) for n in (1, 1, 3, 3, 1)]
    finally:
        torch.set_num_threads(before)
    assert [caplog.text.count(f"eps 1e-05, {n} thread") for n in (1, 3)] == [1, 1]
    assert all(map(torch.equal, results, results[1:]))


def test_the_blocks():
    layer, twin, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(12, 3) + 2
    with bt.accumulate(layer):
        layer(x[:4]), layer(x[4:])
    with bt.no_update(layer):
        same(layer(x), twin(x))
    assert calls() == 4
    same(layer.state_dict(), twin.state_dict())


def test_the_switches_nest():
    with bt.disable():
        states = [bt.is_enabled()]
        with pytest.raises(ZeroDivisionError), bt.enable():  # noqa: PT012
            states.append(bt.is_enabled())
            raise ZeroDivisionError
        states.append(bt.is_enabled())
        F.instance_norm(X)
    assert ([*states, bt.is_enabled()], bt.report()) == ([False, True, False, True], [])


def test_compare_keeps_it_from_the_stock_side():
    bt.compare(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()), X)
    assert (bt.report(), bt.is_enabled()) == ([], True)


def test_threads_compute_while_it_is_switched():
    stock, inputs = network(), [torch.randn(2, 3, size, size) for size in range(5, 9)]
    with bt.disable():
        wanted = [step(model := copy.deepcopy(stock), model, x) for x in inputs]

    def work(index):
        for _ in range(25):
            same(step(model := copy.deepcopy(stock), model, inputs[index]), wanted[index])

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work, index) for index in range(4)]
        for change in itertools.cycle([bt.disable, bt.enable, cache.clear]):
            if all(job.done() for job in jobs):
                break
            change()
            threading.Event().wait(0.002)
    assert [job.result() for job in jobs] == [None] * 4
    assert calls()


def test_a_thread_with_a_small_stack_is_left_to_pytorch():
    want, _ = F.instance_norm(X), F.instance_norm(X)
    before = threading.stack_size(96 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            same(pool.submit(lambda: [F.instance_norm(X) for _ in range(2)]).result(), [want] * 2)
    finally:
        threading.stack_size(before)
    assert (calls(), calls(None)) == (2, 2)


def test_the_smallest_stack_that_is_served_holds_the_widest_sums():
    x = torch.randn(300, 1024, dtype=torch.float64, requires_grad=True)

    def gradient():
        y = F.batch_norm(x, None, None, training=True)
        return torch.autograd.grad(y, x, x.detach().cos())[0]

    want, before = gradient(), threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(gradient).result(), want)
    finally:
        threading.stack_size(before)
    assert (calls(), calls(None)) == (4, 0)


@pytest.mark.linux
def test_a_fork_after_a_parallel_call():
    x = torch.randn(8, 16, 40, 40)
    want, _ = F.instance_norm(x).numpy(), F.instance_norm(x)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not all(np.array_equal(F.instance_norm(x).numpy(), want) for _ in range(3)))
    assert os.waitpid(child, 0)[1] == 0


class Custom(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), SystemExit(3), MemoryError(), Custom(1, 2)], ids=repr
)
@pytest.mark.parametrize("on_main_thread", [True, False])
def test_an_exception_at_any_point_arrives_as_itself(error, on_main_thread):
    layer, x = nn.BatchNorm1d(3, momentum=0.5), X.clone().requires_grad_()
    home, once = os.path.dirname(bnorm.__file__), 0.5 * X.mean((0, 2))

    def interrupted(after):
        def profile(frame, event, _):
            if (
                event == "call"
                and frame.f_code.co_filename.startswith(home)
                and next(count) == after
            ):
                raise error

        count = itertools.count()
        layer.reset_running_stats()
        try:
            with bnorm.config(threads=1):
                count = itertools.count()
                sys.setprofile(profile)
                try:
                    layer(x).sum().backward()
                    (lambda: None)()
                finally:
                    sys.setprofile(None)
        except BaseException as caught:
            return caught
        return None

    def sweep():
        interrupted(-1)
        for after in itertools.count():
            if (caught := interrupted(after)) is None:
                return after
            assert caught is error
            assert not layer.running_mean.any() or torch.allclose(layer.running_mean, once)

    with ThreadPoolExecutor(1) as pool:
        assert (sweep() if on_main_thread else pool.submit(sweep).result()) > 20


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_step(backend):
    model, x = network(), torch.randn(4, 3, 8, 8)
    twin = copy.deepcopy(model)

    def train(model):
        model(x).square().sum().backward()
        return [p.grad for p in model.parameters()], model.state_dict()

    with bt.disable():
        want = train(twin)
    same(torch.compile(train, backend=backend)(model), want)
    assert calls() >= 6


def test_modes_subclasses_and_transforms_see_what_stock_shows():
    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    def norm(x):
        return F.batch_norm(x, None, None, training=True)

    results = []
    for switch in bt.disable, bt.enable, bt.enable:
        seen, x = [], X.clone().requires_grad_()
        with switch():
            with Noting():
                norm(x).sin().sum().backward()
            with torch.device("meta"), torch.inference_mode():
                tagged = norm(X.as_subclass(Tagged)).as_subclass(torch.Tensor)
            mapped = torch.func.vmap(torch.func.grad(lambda x: norm(x).sin().sum()))(
                torch.stack([X, X * X])
            )
        results.append(([x.grad, tagged, mapped], seen))
    for got, shown in results[1:]:
        same(got, results[0][0])
        assert shown == results[0][1]
    assert calls() == 10


@pytest.mark.parametrize("switch", [bt.enable, bt.disable, lambda: bnorm.config(threads=1)])
def test_no_tensor_outlives_its_call(switch):
    def run(eps, dtype):
        tensors = [X.clone(), ONES.to(dtype, copy=True), ONES.clone(), ONES.clone(), ONES.clone()]
        with contextlib.suppress(RuntimeError):
            tensors += OPERATORS["forward"](*tensors, True, 0.1, eps)
            x, weight, _, mean, var, *results = tensors
            tensors += OPERATORS["backward"](
                results[0], x, weight, mean, var, *results[1:], True, eps, [True] * 3
            )
        return [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    with switch():
        cases = [(1e-5, torch.float32), (0.0, torch.float32), (1e-5, torch.float64)] * 3
        storages = [each for case in cases for each in run(*case)]
    gc.collect()
    assert not any(each() is not None for each in storages)


@pytest.mark.linux
@pytest.mark.parametrize("shapes", [2400, pytest.param(30_000, marks=pytest.mark.sweep)])
def test_thousands_of_shapes_keep_memory_flat(shapes):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    room, sizes = torch.randn(40_000), []
    for n in range(shapes):
        columns, rows = divmod(n * 7919 % shapes, 100)  # Large shapes come as early as small ones.
        x = room[: (rows + 2) * (columns + 1)].view(rows + 2, -1)
        first, second = (F.batch_norm(x, None, None, training=True) for _ in range(2))
        assert torch.equal(first, second)
        if n in (shapes // 2, shapes - 1):
            sizes.append(resident())
    assert sizes[1] - sizes[0] < 4 << 20
    assert bnorm.cache_info().entries == cache.CAPACITY
    assert sum(entry.in_python for entry in bt.report()) == shapes * (1 if HAS_FRONT else 2)
