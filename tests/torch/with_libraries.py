"""bnorm's layers in the hands of timm, Lightning and Ultralytics. `make test-models` runs this."""

import copy
import re
from pathlib import Path

import lightning
import pytest
import timm
import torch
import transformers
from architectures import tensors_of, yolo
from lightning.pytorch import callbacks, plugins
from timm import layers, utils
from torch import nn
from torch.testing import assert_close

import bnorm
import bnorm.torch as bt

X = torch.linspace(-2, 9, 4**4).sin().reshape(4, 4, 4, 4) * torch.arange(4.0).view(4, 1, 1, 1) + 2
WITH_OPTIONS = {
    "an activation": lambda: nn.Sequential(bt.BatchNorm2d(4, activation="relu")),
    "ghost batches": lambda: bt.configure(nn.Sequential(nn.BatchNorm2d(4)), ghost=2),
    "a safe rule": lambda: bt.configure(nn.Sequential(nn.BatchNorm2d(4)), skip_nonfinite=True),
    "a frozen subclass": lambda: bt.configure(nn.Sequential(layers.BatchNormAct2d(4)), frozen=True),
}
SYNC_CONVERSIONS = {
    "timm": layers.convert_sync_batchnorm,
    "Lightning": plugins.TorchSyncBatchNorm().apply,
}


def assert_alike(model, twin):
    for training, x in (True, X), (True, X * torch.inf), (False, X):
        assert_close(model.train(training)(x), twin.train(training)(x), equal_nan=True)


@pytest.mark.parametrize("kind", WITH_OPTIONS)
@pytest.mark.parametrize("freeze", [layers.freeze_batch_norm_2d, utils.freeze])
def test_timms_freezing_refuses_a_layer_with_an_option(kind, freeze):
    model = WITH_OPTIONS[kind]()
    layer, twin = model[0], copy.deepcopy(model)
    with pytest.raises(bnorm.Error, match="configure"):
        freeze(model)
    assert model[0] is layer
    assert_alike(model, twin)


def test_timm_freezes_and_unfreezes_a_fused_model():
    stock, x = timm.create_model("mobilenetv3_small_050"), torch.randn(4, 3, 32, 32)
    fused = bt.fuse(copy.deepcopy(stock))
    for change in utils.freeze, utils.unfreeze:
        change(stock), change(fused)
        assert_close(fused(x), stock(x), rtol=1e-3, atol=1e-3)
        assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", list(WITH_OPTIONS)[:3])
@pytest.mark.parametrize("library", SYNC_CONVERSIONS)
def test_a_sync_conversion_keeps_the_option(kind, library):
    model = WITH_OPTIONS[kind]()
    twin, model = copy.deepcopy(model), SYNC_CONVERSIONS[library](model)
    assert isinstance(model[0], bt.SyncBatchNorm)
    assert_alike(model, twin)


def test_timms_sync_conversion_keeps_the_option_of_its_subclass():
    model = WITH_OPTIONS["a frozen subclass"]()
    twin, model = copy.deepcopy(model), layers.convert_sync_batchnorm(model)
    assert isinstance(model[0], layers.SyncBatchNormAct)
    assert_alike(model, twin)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def training_step(self, batch):
        return self.net(batch).sin().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(task, *given, epochs=3):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=list(given),
        enable_checkpointing=False,
        **quiet,
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.cat([X, X + 1]), batch_size=4))


def test_frozen_statistics_survive_lightnings_weight_averaging():
    task = Task()
    task.net(X * 3)
    bt.configure(task, "net.0", frozen=True)
    before = [layer.running_mean.clone() for layer in (task.net[0], task.net[2])]
    fit(task, callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device="cpu"))
    assert torch.equal(task.net[0].running_mean, before[0])
    assert not torch.equal(task.net[2].running_mean, before[1])


@torch.no_grad()
def test_all_of_yolo_folds():
    torch.manual_seed(0)
    stock = yolo()
    for layer in stock.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    stock.train()(torch.rand(8, 3, 128, 128))
    model = bt.fold(copy.deepcopy(stock.eval()), torch.rand(1, 3, 64, 64))
    assert (len(bt.report(model).folded), bt.report(model)) == (81, [])
    for shape in (1, 3, 64, 64), (2, 3, 160, 96):
        x = torch.rand(shape)
        assert_close(tensors_of(model(x)), tensors_of(stock(x)), rtol=1e-2, atol=1e-2)
    with pytest.raises(bnorm.Error, match="exclude="):
        model.fuse(verbose=False)


@torch.no_grad()
def test_a_folded_timm_model_compiles_and_exports():
    stock, x = timm.create_model("tf_efficientnet_lite0").eval(), torch.randn(2, 3, 32, 32)
    bt.recalibrate(stock, [torch.randn(32, 3, 32, 32)])
    model = bt.fold(copy.deepcopy(stock), x)
    exported = torch.onnx.export(model, (x,), verbose=False).model.graph
    assert "BatchNormalization" not in {node.op_type for node in exported}
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), stock(x), rtol=1e-2, atol=1e-2)


def recipe(word):
    """Run the block of the manual's page on statistics that has this word."""
    page = (Path(__file__).parents[2] / "docs" / "statistics.md").read_text()
    (block,) = [each for each in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if word in each]
    exec(block, scope := {"bnorm": bnorm})
    return scope["Statistics"]


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.BatchNorm1d(2))
        self.head = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def forward(self, x, labels=None):
        y = self.head(self.backbone(x))
        return y if labels is None else {"loss": nn.functional.cross_entropy(y, labels)}

    def training_step(self, batch, index):
        return self(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_the_manuals_callbacks(library, tmp_path):
    model, x, labels = Tuned(), torch.randn(32, 2) * 3 + 1, torch.arange(32) % 2
    if library == "lightning":
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=2, callbacks=[recipe(library)()], **quiet)
        trainer.fit(model, torch.utils.data.DataLoader([*zip(x, labels, strict=True)], 8))
    else:
        rows = [{"x": row, "labels": label} for row, label in zip(x, labels, strict=True)]
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
        transformers.Trainer(
            model, arguments, train_dataset=rows, callbacks=[recipe(library)()]
        ).train()
    assert not model.backbone[0].running_mean.any()
    assert_close(model.head[1].running_var, model.head[0](model.backbone(x)).var(0))
