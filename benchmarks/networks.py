"""The networks that the benchmarks train, and one step of training."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch


def _mobilenet() -> tuple[nn.Module, list[nn.Module]]:
    import transformers as hf

    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False, classifier_dropout_prob=0.0)
    model = hf.MobileNetV2ForImageClassification(config)
    return model, [model.mobilenet_v2.conv_stem, *model.mobilenet_v2.layer]


def _resnet() -> tuple[nn.Module, list[nn.Module]]:
    import transformers as hf

    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return model, [block for stage in model.resnet.encoder.stages for block in stage.layers]


def _efficientnet() -> tuple[nn.Module, list[nn.Module]]:
    import timm

    model = timm.create_model("efficientnet_b0")
    return model, [block for stage in model.blocks for block in stage]


def _densenet() -> tuple[nn.Module, list[nn.Module]]:
    import torchvision

    model = torchvision.models.densenet121()
    return model, [m for m in model.modules() if type(m).__name__ == "_DenseLayer"]


# Each gives a model, and the blocks that checkpointing wraps.
NETWORKS = {
    "MobileNetV2": _mobilenet,
    "EfficientNet-B0": _efficientnet,
    "DenseNet-121": _densenet,
    "ResNet-50": _resnet,
}


def _checkpointed(forward: Any, x: Any) -> Any:
    # DenseNet goes on appending to the list that it passes.
    return checkpoint(forward, copy.copy(x) if isinstance(x, list) else x, use_reentrant=False)


def predictor(name: str, side: str, channels_last: bool, size: int) -> Callable[[], torch.Tensor]:
    """Inference on a batch of 8. It returns the norm of the logits."""
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = NETWORKS[name]()[0].to(memory_format=layout)
    x = torch.randn(8, 3, size, size).to(memory_format=layout)
    # With the starting statistics, the values would fade to denormals, which are slow.
    bnorm.torch.recalibrate(model, [x]).eval()
    if side == "fold":
        bnorm.torch.fold(model, x)
    if side == "fuse":
        bnorm.torch.fuse(model)

    @torch.no_grad()
    def predict() -> torch.Tensor:
        output = model(x)
        return getattr(output, "logits", output).norm()

    return predict


def stepper(name: str, side: str, channels_last: bool, size: int) -> Callable[[], torch.Tensor]:
    """Forward, backward and SGD on a batch of 8. It returns the loss."""
    torch.manual_seed(0)
    model, blocks = NETWORKS[name]()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = model.to(memory_format=layout).train()
    x = torch.randn(8, 3, size, size).to(memory_format=layout)
    labels = torch.randint(1000, (8,))
    if "fuse" in side or side == "recompute":
        bnorm.torch.fuse(model, recompute=side == "recompute")
    if "convert" in side:
        bnorm.torch.convert(model)
    if side == "checkpointing":
        for block in blocks:
            block.forward = functools.partial(_checkpointed, block.forward)
    call = torch.compile(model) if "compile" in side else model
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> torch.Tensor:
        output = call(x)
        loss = nn.functional.cross_entropy(getattr(output, "logits", output), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
