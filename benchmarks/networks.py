"""The networks that the benchmarks run, and the sides that they run them on."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import harness
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch
from bnorm.backend.native import front

Built = tuple[nn.Module, list[nn.Module]]  # a model, and the blocks that checkpointing wraps


def _mobilenet() -> Built:
    import transformers as hf

    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False, classifier_dropout_prob=0.0)
    model = hf.MobileNetV2ForImageClassification(config)
    return model, [model.mobilenet_v2.conv_stem, *model.mobilenet_v2.layer]


def _resnet() -> Built:
    import transformers as hf

    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return model, [block for stage in model.resnet.encoder.stages for block in stage.layers]


def _efficientnet() -> Built:
    import timm

    model = timm.create_model("efficientnet_b0")
    return model, [block for stage in model.blocks for block in stage]


def _densenet() -> Built:
    import torchvision

    model = torchvision.models.densenet121()
    return model, [m for m in model.modules() if type(m).__name__ == "_DenseLayer"]


def _from_torchvision(name: str) -> Built:
    import torchvision

    return torchvision.models.get_model(name), []


def _mlp() -> Built:
    blocks = [(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(96, 10)), []


def _volumes() -> Built:
    """It is a small encoder in the style of nnU-Net."""
    widths = (1, 8, 1), (8, 8, 1), (8, 16, 2), (16, 16, 1)
    blocks = [
        nn.Sequential(
            nn.Conv3d(a, b, 3, step, 1),
            nn.InstanceNorm3d(b, affine=True),
            nn.LeakyReLU(inplace=True),
        )
        for a, b, step in widths
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 10)), blocks


def _tiny() -> Built:
    block = nn.Sequential(nn.Conv2d(3, 10, 3, 4), nn.BatchNorm2d(10), nn.ReLU())
    return nn.Sequential(block, nn.AdaptiveAvgPool2d(1), nn.Flatten()), [block]


LARGE = {
    "MobileNetV2": _mobilenet,
    "EfficientNet-B0": _efficientnet,
    "DenseNet-121": _densenet,
    "ResNet-50": _resnet,
}
_NETWORKS = LARGE | {
    "MLP": _mlp,
    "3-D net": _volumes,
    "torchvision's MobileNetV2": functools.partial(_from_torchvision, "mobilenet_v2"),
    "MobileNetV3-small": functools.partial(_from_torchvision, "mobilenet_v3_small"),
    "RegNetY-400MF": functools.partial(_from_torchvision, "regnet_y_400mf"),
    "ResNet-18": functools.partial(_from_torchvision, "resnet18"),
}


def can_autocast() -> bool:
    """Without bfloat16 convolutions in oneDNN, ResNet-18's step takes 9 s, so nobody trains so."""
    if harness.TINY or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return True
    print("\nAutocast is not measured, because this processor has no bfloat16 convolutions.")
    return False


def _checkpointed(forward: Any, x: Any) -> Any:
    # DenseNet goes on appending to the list that it passes.
    return checkpoint(forward, copy.copy(x) if isinstance(x, list) else x, use_reentrant=False)


def switch(side: str) -> None:
    """Do what a side does to the whole process."""
    if side == "enable in Python":
        front.why_unavailable = lambda version: "the benchmark does without it"
    if side.startswith(("enable", "disable")):
        bnorm.torch.enable()
    if side == "disable":
        bnorm.torch.disable()


def work(
    side: str, name: str, shape: list[int], mode: str, layout: str = "NCHW"
) -> Callable[[], torch.Tensor]:
    """Return a training step with SGD, which gives the loss, or an inference, which gives a norm.

    The mode is "training", "autocast", "no_grad" or "inference_mode".
    """
    torch.manual_seed(0)
    model, blocks = _tiny() if harness.TINY else _NETWORKS[name]()
    x = torch.randn((2, 3, 12, 12) if harness.TINY else shape)
    labels = torch.randint(10, x.shape[:1])
    if layout == "NHWC":
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    trains = mode in ("training", "autocast")
    if not trains and any(isinstance(each, nn.BatchNorm2d) for each in model.modules()):
        # With the starting statistics, the values would fade to denormals, which are slow.
        torch.optim.swa_utils.update_bn([torch.cat([x, torch.randn_like(x)])], model)
    model.train(trains)
    if "fold" in side:
        bnorm.torch.fold(model, x)
    if side == "plain fold":
        bnorm.torch.revert(model)
    if ("fuse" in side or side == "recompute") and name != "3-D net":  # It has nothing to fuse.
        bnorm.torch.fuse(model, recompute=side == "recompute")
    if "convert" in side:
        bnorm.torch.convert(model)
    for block in blocks if side == "checkpointing" else ():
        block.forward = functools.partial(_checkpointed, block.forward)
    call = harness.compiled(model) if "compile" in side else model

    def logits() -> torch.Tensor:
        output = call(x)
        return getattr(output, "logits", output)

    if not trains:
        return getattr(torch, mode)()(lambda: logits().norm())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    forward = torch.autocast("cpu", torch.bfloat16)(logits) if mode == "autocast" else logits

    def step() -> torch.Tensor:
        loss = nn.functional.cross_entropy(forward().float(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
