"""Importing the adapter changes nothing, and its hooks leave other models alone."""

import sys
import threading

import pytest
import torch
from support import python
from torch import nn
from torch.ao import quantization
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import bnorm.torch as bt


def test_the_import_changes_nothing():
    code = """
        import random, sys, warnings, numpy, torch
        from torch.ao.quantization import fuser_method_mappings as f, quantization_mappings as q
        from torch.nn.modules import module

        def state():
            tables = [dict(v) for k, v in vars(module).items() if k.endswith("_hooks")]
            tables.append(dict(f._DEFAULT_OP_LIST_TO_FUSER_METHOD))
            tables.append(dict(q.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS))
            drawn = numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
            stock = dict(vars(torch.nn.BatchNorm2d))
            return tables, random.getstate(), drawn, list(warnings.filters), stock

        before = state()
        import bnorm.torch
        print(state() == before, "torch._dynamo" in sys.modules)
        bnorm.torch.fuse(torch.nn.BatchNorm2d(3)), bnorm.torch.BatchNorm2d(3)
        print(state()[0][:-2] == before[0][:-2])
        bnorm.torch.BatchNorm2d(3, ghost=2)
        print(state()[0][:-2] == before[0][:-2])
    """
    assert python(code).stdout.split() == ["True", "False", "True", "False"]


def test_it_works_where_quantization_has_gone():
    code = """
        import sys, torch
        sys.modules["torch.ao.quantization"] = None
        import bnorm.torch
        print(bnorm.torch.BatchNorm1d(3)(torch.randn(4, 3)).shape)
    """
    assert python(code).stdout == "torch.Size([4, 3])"


def test_the_tables_of_quantization_hold_only_classes():
    bt.convert(nn.BatchNorm2d(3))
    table = quantization.get_default_static_quant_module_mappings()
    assert table[bt.BatchNorm2d].__name__
    assert not isinstance(
        nn.Flatten(), tuple(quantization.get_default_compare_output_module_list())
    )


def test_a_stock_module_that_assigns_a_running_variance_compiles():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_var", torch.ones(3))

        def forward(self, x):
            self.running_var = 0.9 * self.running_var + 0.1 * x.var(0)
            return x / self.running_var

    bt.BatchNorm2d(3, ghost=2)
    x = torch.randn(4, 3)
    torch.testing.assert_close(torch.compile(Own(), fullgraph=True, backend="eager")(x), Own()(x))


@pytest.mark.parametrize("options", [{}, {"activation": "relu"}])
def test_a_conversion_does_not_depend_on_other_models(options):
    def python_calls():
        model, calls = nn.Sequential(*(nn.BatchNorm2d(2) for _ in range(20))), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(event))
        try:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        finally:
            sys.setprofile(None)
        return len(calls)

    others = [bt.BatchNorm2d(2, ghost=2)]
    alone = python_calls()
    others += [bt.BatchNorm2d(2, **options) for _ in range(200)]
    assert python_calls() < 1.1 * alone


def test_a_stock_model_is_built_while_another_thread_makes_layers():
    def make():
        while not is_done.is_set():
            kept[len(kept) // 2] = bt.BatchNorm2d(4, ghost=2)

    kept, is_done = [bt.BatchNorm2d(4, ghost=2) for _ in range(50)], threading.Event()
    interval, thread = sys.getswitchinterval(), threading.Thread(target=make)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        built = [nn.Sequential(DetrFrozenBatchNorm2d(4)) for _ in range(1000)]
    finally:
        is_done.set(), thread.join(), sys.setswitchinterval(interval)
    assert {type(model[0]) for model in built} == {DetrFrozenBatchNorm2d}
