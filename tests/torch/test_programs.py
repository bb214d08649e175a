"""Random small programs, fused and unfused. Wherever stock has a result, fuse has the same.

A program is a list of steps on a stack of tensors. Runs of steps lie in scopes, such as
checkpoints. One of several endings then takes gradients. The program changes between calls.
"""

import collections
import contextlib
import copy
import functools
import random as dice
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import get_gradient_edge, save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")


class Step(NamedTuple):
    operation: object
    first: int  # Both count back from the top of the stack.
    second: int
    forgets: bool  # The first operand leaves the stack, so that it may die.
    number: int


class Scope(NamedTuple):
    kind: object
    steps: list


def norm(model, number, a, b):
    return model.norms[number % 4](a)


def linear(model, number, a, b):
    return model.linear(a)


def logger(model, number):
    def log(gradients):
        model.log[number].append([g if g is None else g.clone() for g in gradients])
        return tuple(g if g is None else g * 1.5 for g in gradients)

    return log


def tensor_hook(model, number, a, b):
    # Stock PyTorch crashes on a hook for a view whose base changed, unless grad_fn is read first.
    if model.takes_hooks and a.requires_grad and (not a._is_view() or a.grad_fn):
        a.register_hook(lambda g: logger(model, number)([g])[0])
    return a


def node_hook(model, number, a, b):
    """On a node with one input. A BatchNorm's has fewer edges than PyTorch's has results."""
    if model.takes_hooks and a.grad_fn is not None and len(a.grad_fn.next_functions) == 1:
        a.grad_fn.register_hook(lambda results, upstream: logger(model, number)(results))
    return a


def hook_on_the_node_before(model, number, a, b):
    before = a.grad_fn.next_functions[0][0] if model.takes_hooks and a.grad_fn else None
    # A parameter's node keeps its hooks from call to call, until the garbage collector runs.
    if before and not isinstance(getattr(before, "variable", None), nn.Parameter):
        before.register_prehook(logger(model, number))
    return a


def edge(model, number, a, b):
    if a.grad_fn is not None:
        model.edges.append(get_gradient_edge(a))
    return a


def unrecorded(model, number, a, b):
    with torch.no_grad():
        return a.relu() + b


class Unseen(torch.autograd.Function):
    """Gives its input a gradient, without any operation on it that a subclass would see."""

    @staticmethod
    def forward(ctx, a, b):
        return b.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * 0.5, dy


def plain(function):
    return lambda model, number, a, b: function(a, b)


ACTIVATIONS = [
    plain(lambda a, b: F.relu(a)),
    plain(lambda a, b: F.silu(a)),
    plain(lambda a, b: a.relu_()),
    plain(lambda a, b: F.silu(a, inplace=True)),
]
DROPOUT = plain(lambda a, b: F.dropout(a, 0.3))
OPERATIONS = [
    *ACTIVATIONS,
    *[norm, linear, plain(torch.add), plain(torch.Tensor.add_)] * 2,
    *[tensor_hook, node_hook, hook_on_the_node_before, edge, unrecorded, plain(Unseen.apply)],
    plain(lambda a, b: a),
    plain(lambda a, b: a.view_as(a)),
    plain(lambda a, b: a.detach()),
    plain(lambda a, b: a.mul_(0.5)),
    plain(lambda a, b: a * b.tanh()),
    DROPOUT,
]


def within(context):
    def scope(function, *values):
        with context():
            return function(*values)

    return scope


def checkpointed(reentrant):
    def scope(function, *values):
        versions = [each._version for each in values]
        results = checkpoint(function, *values, use_reentrant=reentrant)
        if [each._version for each in values] != versions:
            raise RuntimeError("a function that changes its inputs cannot be run twice")
        return results

    return scope


SCOPES = [
    *[checkpointed(reentrant=False)] * 3,
    *[checkpointed(reentrant=True)] * 2,
    within(save_on_cpu),
    within(lambda: saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)),
    within(lambda: FlopCounterMode(display=False)),
]


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(3, eps=0.1) for _ in range(4))
        self.linear = nn.Linear(3, 3)
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def run(self, steps, *values):
        values = list(values)
        for step in steps:
            if isinstance(step, Scope):
                values = list(step.kind(functools.partial(self.run, step.steps), *values))
                continue
            first, second = (-1 - back % len(values) for back in (step.first, step.second))
            values.append(step.operation(self, step.number, values[first], values[second]))
            if step.forgets:
                del values[first - 1]
        return tuple(values)

    def forward(self, x, steps):
        self.log, self.edges, self.takes_hooks = collections.defaultdict(list), [], True
        values = self.run(steps, x * 1, x.cos())
        return values[-1], values[len(values) // 2]


def draw_step(random, operation=None, first=None):
    return Step(
        operation or random.choice(OPERATIONS),
        random.choice([0, 0, 0, 1, 2]) if first is None else first,
        random.randint(1, 4),
        random.random() < 0.7,
        random.randrange(1 << 30),
    )


def draw_steps(random):
    steps = []
    while len(steps) < 10:
        if random.random() < 0.3:
            steps += [draw_step(random, norm), draw_step(random, random.choice(ACTIVATIONS), 0)]
        else:
            steps.append(draw_step(random))
    return steps


def cut(random, steps):
    """Put runs of the steps into scopes, which may nest."""
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        start, end = sorted(random.sample(range(len(steps) + 1), 2))
        steps = [*steps[:start], Scope(random.choice(SCOPES), steps[start:end]), *steps[end:]]
    return steps


class Tagged(torch.Tensor):
    pass


def loss_of(outputs):
    return outputs[0].sin().sum() + outputs[1].cos().sum()


def backward(model, outputs, leaves):
    loss_of(outputs).backward()


def backward_twice(model, outputs, leaves):
    outputs[0].sin().sum().backward(retain_graph=True)
    loss_of(outputs).backward()


def subclass_loss(model, outputs, leaves):
    (loss_of(outputs) * torch.ones(()).as_subclass(Tagged)).backward()


def counted_backward(model, outputs, leaves):
    with FlopCounterMode(display=False):
        loss_of(outputs).backward()


def on_another_thread(model, outputs, leaves):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss_of(outputs).backward).result()


def on_two_threads(model, outputs, leaves):
    # The passes would race to log, and a checkpoint's second forwards to hook and to update.
    loss, before, model.takes_hooks = loss_of(outputs), copy.deepcopy(model.state_dict()), False
    with ThreadPoolExecutor(2) as pool:
        options = {"retain_graph": True, "allow_unused": True}
        passes = [pool.submit(grad, loss * n, leaves, **options) for n in (1, 2)]
    model.log.clear()
    model.load_state_dict(before)
    return [each.result() for each in passes]


def batched(model, outputs, leaves):
    many = torch.randn(2, *outputs[0].shape, dtype=outputs[0].dtype)
    result = grad(outputs[0], leaves, many, is_grads_batched=True, allow_unused=True)
    model.log.clear()  # What the hooks saw is batched, and cannot be read outside.
    return result


def intermediate(model, outputs, leaves):
    return grad(loss_of(outputs), [outputs[1], *model.edges, *leaves], allow_unused=True)


def second_derivative(model, outputs, leaves):
    first = grad(loss_of(outputs), leaves, create_graph=True, materialize_grads=True)
    model.log.clear()
    second = grad(sum(each.square().sum() for each in first), leaves, materialize_grads=True)
    # A hook may be given zeros by one formula where another has no gradient at all.
    for number, calls in list(model.log.items()):
        model.log[number] = sum(g for gradients in calls for g in gradients if g is not None)
        if not torch.as_tensor(model.log[number]).abs().gt(1e-3).any():
            del model.log[number]
    return first, second


ENDINGS = [
    *[backward] * 3,
    *[backward_twice, subclass_loss, counted_backward, on_another_thread, on_two_threads],
    *[batched, intermediate, second_derivative, second_derivative],
]


def outcome(model, x, steps, ending, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    outputs = model(x := x.clone().requires_grad_(), steps)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    result = ending(model, outputs, leaves) if torch.is_grad_enabled() else None
    gradients = [leaf.grad for leaf in leaves]
    return [each * 1 for each in outputs], result, gradients, dict(model.log), model.state_dict()


def check(seed, dtype, counts, change=bt.fuse):
    random = dice.Random(seed)
    torch.manual_seed(seed)
    mode = random.choice(["training"] * 4 + ["eval", "frozen", "no_grad"])
    stock = Program().to(dtype).train(mode == "training")
    stock.norms.requires_grad_(mode != "frozen")
    fused, steps = change(copy.deepcopy(stock), recompute=seed % 3 == 0), draw_steps(random)
    for call in range(4):
        if call and random.random() < 0.5:
            steps[random.randrange(len(steps))] = draw_step(random)
        ending, before = random.choice(ENDINGS), copy.deepcopy(stock.state_dict())
        x, scoped = torch.randn(8, 3, dtype=dtype), cut(random, steps)
        if ending is on_two_threads and scoped != steps and DROPOUT in [s.operation for s in steps]:
            ending = on_another_thread  # PyTorch can deadlock if two checkpoints reseed at once.
        given = x, scoped, ending, seed + call
        with torch.set_grad_enabled(mode != "no_grad"):
            try:
                if scoped != steps:
                    # Under hooks PyTorch misses a change to a saved tensor, and gives garbage.
                    outcome(stock, x, steps, ending, seed + call)
                    stock.load_state_dict(before)
                want = outcome(stock, *given)
            except (RuntimeError, AssertionError):
                # The program is not valid. Its failure must leave no trace on later calls.
                with contextlib.suppress(RuntimeError, AssertionError):
                    outcome(fused, *given)
                for model in stock, fused:
                    model.load_state_dict(before)
                continue
            got = outcome(fused, *given)
        limit = 2e-3 if dtype == torch.float32 else 1e-7
        assert_close(got, want, rtol=limit, atol=limit)
        counts[ending.__name__] += 1
        counts["fused"] += change is bt.fuse and any(n._bnorm_record["fused"] for n in fused.norms)


def check_all(seeds, dtype):
    counts = collections.Counter()
    for seed in seeds:
        try:
            check(seed, dtype, counts)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert counts["fused"] > len(seeds)
    assert min(counts[ending.__name__] for ending in ENDINGS) > len(seeds) / 20


def test_random_programs():
    check_all(range(200), torch.float32)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, 20_000, 1000))
def test_many_random_programs(first):
    check_all(range(first, first + 1000), torch.float64)
