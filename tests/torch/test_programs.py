"""Random small programs, fused and unfused."""

import copy
import random as dice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")


def hooked(model, a, b):
    # Stock PyTorch crashes on a hook for a view whose base changed, unless grad_fn is read first.
    if a.requires_grad and (a.grad_fn or a.is_leaf):
        a.register_hook(lambda g: g * 1.5)
    return a


def unrecorded(model, a, b):
    with torch.no_grad():
        return a.relu() + b


STEPS = [
    *[lambda model, a, b: model.norms[model.turn % 4](a)] * 5,
    *[lambda model, a, b: a + b, lambda model, a, b: a.add_(b)] * 2,
    *[lambda model, a, b: F.relu(a), lambda model, a, b: F.silu(a)] * 2,
    lambda model, a, b: a.relu_(),
    lambda model, a, b: F.silu(a, inplace=True),
    lambda model, a, b: a,
    lambda model, a, b: a.view_as(a),
    lambda model, a, b: a.detach(),
    lambda model, a, b: a.mul_(0.5),
    lambda model, a, b: a * b.tanh(),
    hooked,
    unrecorded,
]


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(3, eps=0.1) for _ in range(4))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, steps):
        values = [x * 1, x.cos()]
        for self.turn, (step, first, second, forgets) in enumerate(steps):
            first, second = (-1 - back % len(values) for back in (first, second))
            values.append(step(self, values[first], values[second]))
            if forgets:
                del values[first - 1]
        return values[-1], values[len(values) // 2]


def draw(random):
    return (
        random.choice(STEPS),
        random.choice([0, 0, 0, 1, 2]),
        random.randint(1, 4),
        random.random() < 0.7,
    )


def outcome(model, x, steps):
    x = x.clone().requires_grad_()
    model.zero_grad()
    outputs = model(x, steps)
    loss = outputs[0].sin().sum() + outputs[1].cos().sum()
    if loss.requires_grad:
        loss.backward()
    return outputs, x.grad, [p.grad for p in model.parameters()], model.state_dict()


def check(seed):
    """How many calls were compared, and how many of those fused something."""
    random, compared, fused_calls = dice.Random(seed), 0, 0
    torch.manual_seed(seed)
    mode = random.choice(["training", "training", "eval", "frozen", "no_grad"])
    stock = Program().train(mode == "training").requires_grad_(mode != "frozen")
    fused, steps = (
        bt.fuse(copy.deepcopy(stock), recompute=seed % 3 == 0),
        [draw(random) for _ in range(10)],
    )
    has_changed = False
    for call in range(6):
        if call > 1 and random.random() < 0.5:
            steps[random.randrange(10)], has_changed = draw(random), True
        x, before = torch.randn(8, 3), copy.deepcopy(stock.state_dict())
        with torch.set_grad_enabled(mode != "no_grad"):
            try:
                want = outcome(stock, x, steps)
            except RuntimeError:  # the program is not valid
                stock.load_state_dict(before)
                continue
            try:
                got = outcome(fused, x, steps)
            except bnorm.errors.InputChangedError:
                if not has_changed:
                    raise
                fused.load_state_dict(stock.state_dict())
                continue
        assert_close(got, want, rtol=1e-3, atol=1e-3, msg=lambda text: f"seed {seed}: {text}")
        assert {type(output) for output in got[0]} == {torch.Tensor}
        compared, fused_calls = (
            compared + 1,
            fused_calls + any(n._bnorm_habit.fused for n in fused.norms),
        )
    return compared, fused_calls


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 25))]
)
def test_random_programs(first):
    compared, fused = map(sum, zip(*map(check, range(200 * first, 200 * first + 200)), strict=True))
    assert compared > 600
    assert fused > 250
