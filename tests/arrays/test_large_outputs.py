"""Huge pages and reused buffers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import python

import bnorm
from bnorm.arrays import reuse

SHAPE = (8, 16, 256, 256)  # 32 MB


@pytest.fixture(autouse=True)
def no_buffers(monkeypatch):
    monkeypatch.setattr(reuse, "_buffers", [])


@pytest.mark.parametrize("advised", [True, False])
@pytest.mark.linux
def test_huge_pages_are_asked_for_unless_switched_off(advised):
    code = """
        import torch, bnorm
        at = bnorm.forward(torch.ones(8, 16, 256, 256))[0].data_ptr() + 8192
        for line in open("/proc/self/smaps"):
            words = line.split()
            if "-" in words[0]:
                low, high = (int(end, 16) for end in words[0].split("-"))
            elif words[0] == "VmFlags:" and low <= at < high:
                print("hg" in words)
    """
    has_them = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert python(code, BNORM_HUGE_PAGES=str(advised)).stdout == str(advised and has_them)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_reuse_stays_within_its_bound(kind):
    x = kind(np.ones(SHAPE, np.float32))
    with bnorm.config(reuse_mb=70):
        results = [bnorm.forward(x)[0] for _ in range(4)]
        kept = [id(buffer.memory) for buffer in reuse._buffers]
        del results
        for _ in range(3):
            bnorm.forward(x)
        assert [id(buffer.memory) for buffer in reuse._buffers] == kept
        assert len(kept) == 2
    with bnorm.config(reuse_mb=0):
        bnorm.forward(x)
    assert reuse._buffers == []


def saved_by_autograd(y):
    weight = torch.ones((), requires_grad=True)
    loss = (y * weight).mean()
    return lambda: torch.autograd.grad(loss, weight)[0]


def through_its_storage(y):
    storage = y.untyped_storage()
    return lambda: torch.empty(0).set_(storage).mean()


HOLDERS = {
    "a view": lambda y: y[1, 2].mean,
    "NumPy": lambda y: y.numpy()[1].mean,
    "DLPack": lambda y: np.from_dlpack(y)[1].mean,
    "the storage": through_its_storage,
    "autograd": saved_by_autograd,
}


@pytest.mark.parametrize("holder", [*HOLDERS, "an array's view", "a memoryview"])
def test_a_result_that_is_still_held_is_never_reused(holder):
    x, stored = torch.ones(SHAPE), {"mean": np.zeros(16), "var": np.ones(16), "eps": 0}
    if holder in HOLDERS:
        read = HOLDERS[holder](bnorm.infer(x, **stored))
    else:
        x = x.numpy()
        hold = memoryview if holder == "a memoryview" else np.transpose
        read = np.asarray(hold(bnorm.infer(x, **stored))).mean
    for _ in range(2):
        assert bnorm.infer(x * 5, **stored).mean() == 5
    assert read() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(0)]
)
def test_a_buffer_that_was_shared_or_resized_is_dropped(change):
    change(bnorm.forward(torch.ones(SHAPE))[0])
    y = bnorm.forward(torch.ones(SHAPE))[0]
    assert (y.is_shared(), y.any().item(), y._version) == (False, False, 0)
