"""Public architectures, fused against stock: what could fuse, what does, and how results differ.

`make test-models` runs this file, and prints the table of docs/models.md.
"""

import copy
import importlib
import os
import sys
from importlib import metadata
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import bnorm.torch as bt

ACTIVATIONS = {"relu", "hardtanh", "silu", "leaky_relu", "hardswish", "gelu"}


class Dataflow(TorchDispatchMode):
    """Follows each BatchNorm's output through the operators that a stock model really runs."""

    def __init__(self, model):
        super().__init__()
        self.waiting, self.found, self.layer = WeakIdKeyDictionary(), {}, None
        for name, module in model.named_modules():
            if hasattr(module, "running_var"):
                module.register_forward_pre_hook(lambda *_, n=name: setattr(self, "layer", n))
                if not isinstance(module, nn.modules.batchnorm._BatchNorm):  # frozen
                    # timm's goes on to its own `drop` and `act`.
                    last = getattr(module, "drop", module)
                    last.register_forward_hook(lambda m, i, z, n=name: self.start(n, z))

    def start(self, layer, z):
        self.waiting[z] = layer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.rstrip("_")
        tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        if name == "detach":  # autograd saving a tensor
            return result
        layers = [self.waiting.pop(t) for t in tensors if t in self.waiting]
        if name == "clone" and layers:  # an in-place activation's copy of its input
            self.waiting[args[0]] = layers[0]
        elif name in ACTIVATIONS and layers:
            self.found[layers[0]] = "relu6" if name == "hardtanh" else name
        if "batch_norm" in name:
            self.start(self.layer, result[0])
        return result


def vision(name, **options):
    return lambda: importlib.import_module("torchvision").models.get_model(name, **options)


def timm(name, frozen=False, **options):
    def build():
        library = importlib.import_module("timm")
        model = library.create_model(name, **options)
        with torch.no_grad():
            return library.layers.freeze_batch_norm_2d(model) if frozen else model

    return build


def faster_rcnn_backbone():
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    return resnet_fpn_backbone(backbone_name="resnet50", weights=None)


def yolo():
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


def hf(name, frozen=False, **options):
    def build():
        import transformers

        kind = getattr(transformers, name)
        model = kind(kind.config_class(**options))
        if frozen:
            with torch.no_grad():
                transformers.models.detr.modeling_detr.replace_batch_norm(model)
        return model

    return build


MODELS = {
    **{
        f"torchvision {name}": vision(name)
        for name in (
            *("resnet50", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_large"),
            *("efficientnet_b0", "regnet_y_400mf", "shufflenet_v2_x1_0", "mnasnet1_0", "vgg11_bn"),
        )
    },
    "torchvision googlenet": vision("googlenet", init_weights=False),
    "torchvision deeplabv3": vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "torchvision resnet50 FPN, frozen": faster_rcnn_backbone,
    **{
        f"timm {name}": timm(name)
        for name in (
            *("resnet18", "efficientnet_b0", "mobilenetv3_large_100", "regnety_004", "densenet121"),
            *("cspdarknet53", "resnetv2_50", "hrnet_w18_small", "repvgg_a0", "convmixer_768_32"),
            *("ghostnet_100", "xception41", "mobilevit_xs", "resnet26t", "resnext26ts"),
        )
    },
    "timm tf_efficientnet_b0": timm("tf_efficientnet_b0"),
    "timm levit_128s": timm("levit_128s", img_size=64),
    "timm efficientnet_b0, frozen": timm("efficientnet_b0", frozen=True),
    "transformers ResNet": hf("ResNetModel"),
    "transformers ResNet, frozen": hf("ResNetModel", frozen=True),
    "transformers MobileNetV1": hf("MobileNetV1Model"),
    "transformers MobileNetV2": hf("MobileNetV2Model"),
    "transformers RegNet": hf("RegNetModel", depths=[1, 2, 2, 1]),
    "transformers MobileViT": hf("MobileViTModel"),
    "transformers LeViT": hf("LevitForImageClassification", image_size=64),
    "transformers RT-DETR backbone": hf("RTDetrResNetBackbone"),
    "ultralytics YOLO11n": yolo,
}


class Result(NamedTuple):
    layers: int
    could: int
    did: int
    folded: int
    exported: int | None  # So many BatchNorms are gone from PyTorch's ONNX export.
    errors: tuple[float, float, float]  # of outputs, gradients and buffers


def tensors_of(output):
    output = output.to_tuple() if hasattr(output, "to_tuple") else output
    return [t for t in tree_leaves(output) if isinstance(t, torch.Tensor)]


def step(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = tensors_of(model(x))
    sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs).backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [
        torch.cat([t.detach().flatten().double() for t in each])
        for each in (outputs, grads, model.buffers())
    ]


class Tensors(nn.Sequential):
    def forward(self, x):
        return tensors_of(super().forward(x))


def removed_by_the_exporter(model, x):
    """None if the layers are frozen ones, whose arithmetic is no BatchNorm to an exporter."""
    layers = [model.get_submodule(entry.name) for entry in bt.report(model)]
    if not all(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers):
        return None
    model = Tensors(copy.deepcopy(model).float()).eval()
    graph = torch.onnx.export(model, (x.float(),), verbose=False).model.graph
    return len(layers) - sum(node.op_type == "BatchNormalization" for node in graph)


def measure(build, with_exporter=False):
    """In float64, since rounding in float32 grows through a deep network until it hides a fault."""
    torch.manual_seed(0)
    stock, x = build().double().train(), torch.randn(4, 3, 64, 64, dtype=torch.float64)
    for module in stock.modules():
        if hasattr(module, "running_var") and module.weight is not None:
            nn.init.uniform_(module.weight, 0.5, 1)
            nn.init.uniform_(module.bias, -0.5, 0.5)
    fused, watched = bt.fuse(copy.deepcopy(stock)), copy.deepcopy(stock)
    with Dataflow(watched) as flow:
        torch.manual_seed(1)
        watched(x)
    could = flow.found

    errors = []
    for training in True, False, True:
        pairs = zip(step(fused.train(training), x), step(stock.train(training), x), strict=True)
        errors.append([((got - want).norm() / want.norm()).item() for got, want in pairs])
    report = bt.report(fused)
    did = sum(entry.name in could and entry.fused == could[entry.name] for entry in report)
    exported = removed_by_the_exporter(stock.eval(), x[:2]) if with_exporter else None
    other = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    with torch.no_grad():
        want = tensors_of(stock.eval()(other))
        folded = len(bt.report(bt.fold(stock, x[:2])).folded)
        torch.testing.assert_close(tensors_of(stock(other)), want)
        torch.testing.assert_close(tensors_of(bt.revert(stock)(other)), want)
    errors = tuple(torch.tensor(errors).amax(0).tolist())
    return Result(len(report), len(could), did, folded, exported, errors)


TOLERANCE = 1e-7


def main():
    names = [name for name in MODELS if all(word in name for word in sys.argv[1:])]
    counts = "BatchNorms | Could fuse | Did | Folded | By ONNX export"
    print(f"| Model | {counts} | Outputs | Gradients | Buffers |\n|---|" + "--:|" * 8)
    results = []
    for name in names:
        results.append(result := measure(MODELS[name], with_exporter=True))
        cells = [
            name,
            *("" if n is None else str(n) for n in result[:5]),
            *(f"{error:.0e}" for error in result.errors),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    layers, could, did, folded = (sum(each[column] for each in results) for column in range(4))
    exported = sum(each.exported or 0 for each in results)
    print(f"| All {len(names)} | {layers} | {could} | {did} | {folded} | {exported} | | | |\n")
    packages = "torch", "torchvision", "timm", "transformers", "ultralytics"
    print(*(f"{name} {metadata.version(name)}" for name in packages))
    if did < 0.99 * could or not all(e < TOLERANCE for result in results for e in result.errors):
        sys.exit(f"fewer than 99% fused, or an error is not below {TOLERANCE}")


if __name__ == "__main__":
    main()
