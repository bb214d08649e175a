"""SyncBatchNorm in real processes on loopback."""

import sys

import pytest
import torch
from support import DATA, finish, start

import bnorm.torch as bt

SCENARIOS = [
    "uneven_and_one_empty",
    "one_value_each",
    "all_empty",
    "fused_on_an_offset",
    "one_collective_each_way",
    "one_rank_in_eval",
    "half_buffers",
    "residual_of_another_type",
    "process_groups",
    "data_parallel_and_fused",
    "subclasses_and_lazy_layers",
    "fused_blocks",
    "recomputing",
    "masked",
    "recalibrating",
    "recalibrating_synchronized_layers",
    "recalibrating_layer_by_layer",
    "blocks",
    "a_subclass_that_cannot_be_synchronized",
    "without_kernels",
    "left_to_pytorch_on_a_gpu",
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.mark.parametrize(
    ("device", "scenarios"),
    [
        ("cpu", SCENARIOS),
        pytest.param("cpu", ["on_triton"], marks=[pytest.mark.sweep, pytest.mark.linux]),
        pytest.param("cuda", [*SCENARIOS, "on_triton"], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "interpreted", "cuda"],
)
def test_three_processes(tmp_path, device, scenarios):
    variables = LOOPBACK | {"TRITON_INTERPRET": str(int(scenarios == ["on_triton"]))}
    variables |= {"BNORM_PREFER": "triton" if device == "cuda" else ""}
    worker = DATA.parent / "torch/sync_worker.py"
    children = [
        start(worker, rank, tmp_path / "store", device, *scenarios, **variables)
        for rank in range(3)
    ]
    try:
        for child in children:
            assert [
                line for line in finish(child).stdout.splitlines() if "Gloo" not in line
            ] == scenarios
    finally:
        for child in children:
            child.kill()


def test_alone_it_is_plain_batch_norm():
    x = torch.randn(6, 3, 2)
    torch.testing.assert_close(bt.SyncBatchNorm(3)(x), torch.nn.BatchNorm1d(3)(x))


@pytest.mark.sweep
def test_the_example_under_torchrun():
    example = DATA.parents[1] / "examples" / "sync_batch_norm.py"
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    assert (
        "The statistics are the same in all 2 processes"
        in finish(start(*launcher, example, **LOOPBACK)).stdout
    )
