"""A checkpoint's second forward runs on the back end of its first."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import bnorm
import bnorm.torch as bt


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward", ["on a thread", "after the block", "alone in the block"])
@pytest.mark.parametrize("block", [contextlib.nullcontext, bt.no_update])
def test_it_keeps_its_back_end(reentrant, backward, block):
    model, x = bt.convert(nn.BatchNorm1d(4)), torch.randn(8, 4, requires_grad=True)
    config, backends = functools.partial(bnorm.config, prefer="reference"), []

    def run(x):
        y = model(x)
        backends.extend([y.grad_fn.context.backend] if y.requires_grad else [])
        return y

    for _ in range(2):  # The second time, the calls have been prepared.
        with contextlib.ExitStack() as stack, set_checkpoint_early_stop(False), block(model):
            if backward != "alone in the block":
                stack.enter_context(config())
            loss = checkpoint(run, x, use_reentrant=reentrant).sum()
            if backward == "after the block":
                stack.close()
            elif backward == "alone in the block":
                stack.enter_context(config())
            with ThreadPoolExecutor(1) as pool:
                pool.submit(
                    loss.backward
                ).result() if backward == "on a thread" else loss.backward()
    want = "native" if backward == "alone in the block" else "reference"
    assert backends == [want] * (2 if reentrant else 4)


def test_a_checkpoint_of_one_of_bnorms_own_layers():
    layer, x = bt.BatchNorm1d(4), torch.randn(8, 4, requires_grad=True)
    with bnorm.config(threads=1), bt.no_update(layer):
        y = checkpoint(layer, x, use_reentrant=True)
    (want,) = torch.autograd.grad(nn.BatchNorm1d(4)(x).sin().sum(), x)
    y.sin().sum().backward()
    torch.testing.assert_close(x.grad, want, rtol=1e-4, atol=1e-4)
    assert layer.num_batches_tracked == 0
