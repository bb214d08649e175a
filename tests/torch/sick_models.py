"""`diagnose` on real models. `make test-models` runs this file, which downloads two ResNets."""

import copy

import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits, load_sample_images
from torch import nn

import bnorm.torch as bt

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@pytest.fixture(scope="module", params=["resized", "at full size"])
def photographs(request):
    """Four shuffled batches of crops, with values from 0 to 1."""
    torch.manual_seed(0)
    ours = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    images = [*load_sample_images().images, *ours, skimage.data.stereo_motorcycle()[0]]
    images = [torch.tensor(image).permute(2, 0, 1) / 255 for image in images]

    def crop(image):
        side = int(min(image.shape[1:]) * (0.4 + 0.6 * torch.rand(())))
        side = side if request.param == "resized" else 224
        top, left = (int(torch.randint(size - side + 1, ())) for size in image.shape[1:])
        part = image[None, :, top : top + side, left : left + side]
        return F.interpolate(part, 224, mode="bilinear", antialias=True)

    return torch.cat([crop(images[n]) for n in torch.randint(len(images), (64,))]).split(16)


@pytest.fixture(scope="module", params=["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def resnet(request):
    if request.param.startswith("timm"):
        return timm.create_model(f"hf-hub:{request.param}", pretrained=True).eval()
    return hf.AutoModelForImageClassification.from_pretrained(request.param)


def test_photographs_get_no_finding(resnet, photographs):
    diagnosis = bt.diagnose(resnet, [(x - MEAN) / DEVIATION for x in photographs])
    print(diagnosis.layers[0], max(diagnosis.layers, key=lambda row: row.drift))
    assert diagnosis.findings == []


@pytest.mark.parametrize("size", [2, 16])
@torch.no_grad()
def test_recalibrate_comes_close_on_a_deep_network(resnet, photographs, size):
    """The batches of 16 are sorted by their brightness."""
    x = F.interpolate(torch.cat(photographs[:2]), 64, mode="area")
    x = (x[x.mean((1, 2, 3)).argsort()] - MEAN) / DEVIATION
    model, errors = bt.recalibrate(copy.deepcopy(resnet), x.split(size)), []

    def compare(layer, args):
        var, mean = torch.var_mean(args[0], (0, 2, 3))
        var, own = var + layer.eps, layer.running_var + layer.eps
        errors.extend([(mean - layer.running_mean) / var.sqrt(), (var / own).log() / 2])

    for entry in bt.report(model):
        model.get_submodule(entry.name).register_forward_pre_hook(compare)
    model(x)
    print(f"\nthe worst channel is {(worst := torch.cat(errors).abs().max()):.1e} away", end=" ")
    assert worst < 0.02


WRONG = {"0 to 255": lambda x: x * 255, "0 to 1": lambda x: x, "-1 to 1": lambda x: 2 * x - 1}


@pytest.mark.parametrize("prepare", WRONG.values(), ids=WRONG)
def test_a_wrong_normalization_blames_the_first_layer(resnet, photographs, prepare):
    diagnosis = bt.diagnose(resnet, map(prepare, photographs[:2]))
    print(diagnosis.layers[0])
    first = diagnosis.findings[0]
    assert (first.kind, first.layer) == ("mismatch", diagnosis.layers[0].name)


PIXELS, LABELS = map(torch.tensor, load_digits(return_X_y=True))
PIXELS = PIXELS.float() / 16
ORDER = torch.randperm(len(PIXELS), generator=torch.Generator().manual_seed(0))
TEST, TRAIN = ORDER[:400], ORDER[400:]


def classifier(momentum=0.1):
    torch.manual_seed(0)
    layers = []
    for inputs in 64, 96, 96, 96:
        layers += nn.Linear(inputs, 96), nn.BatchNorm1d(96, momentum=momentum), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(96, 10))


def shuffled(size=64, prepare=lambda x: x):
    rows = TRAIN[torch.randperm(len(TRAIN))].split(size)
    return [(prepare(PIXELS[each]), LABELS[each]) for each in rows if len(each) == size]


def by_class():
    pairs = (torch.randperm(10)[:2] for _ in range(21))
    rows = (TRAIN[torch.isin(LABELS[TRAIN], pair)] for pair in pairs)
    rows = (each[torch.randperm(len(each))[:64]] for each in rows)
    return [(PIXELS[each], LABELS[each]) for each in rows]


def usual_loss(model, batch):
    x, labels = batch
    return F.cross_entropy(model(x), labels)


def train(model, epoch, epochs, loss=usual_loss, rate=2e-3):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for done in range(epochs):
        optimizer.param_groups[0]["lr"] = rate * (1 - done / epochs)
        for batch in epoch():
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracy(model, prepare=lambda x: x):
    return (model.eval()(prepare(PIXELS[TEST])).argmax(1) == LABELS[TEST]).float().mean().item()


def require(kind, diagnosis, sick, cured):
    print(f"\n{kind}: {sick:.0%} in eval mode, and {cured:.0%} after the cure", end=" ")
    assert diagnosis.findings[0].kind == kind
    assert cured > 0.93
    assert 1 - cured < 0.7 * (1 - sick)


def test_a_healthy_model():
    model = train(classifier(), shuffled, 15)
    assert bt.diagnose(model, shuffled()).findings == []
    assert accuracy(model) > 0.96


def darker(x):
    return 0.3 * x - 0.5


@pytest.mark.parametrize(
    ("kind", "options", "prepare"),
    [
        ("unsettled", {"momentum": 0.002}, lambda x: x),
        ("mismatch", {}, darker),
    ],
)
def test_what_recalibrate_cures(kind, options, prepare):
    model = train(classifier(**options), shuffled, 8)
    batches = shuffled(prepare=prepare)
    diagnosis, sick = bt.diagnose(model, batches), accuracy(model, prepare)
    require(kind, diagnosis, sick, accuracy(bt.recalibrate(model, batches), prepare))
    assert bt.diagnose(model, batches).findings == []


def test_dropout_before_a_batchnorm():
    # Pooling after a ReLU turns the variance that dropout adds into a shift of the next mean.
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for inputs in 1, 24:
        layers += nn.Conv2d(inputs, 24, 3, padding=1), nn.Dropout(0.7)
        layers += nn.BatchNorm2d(24), nn.ReLU()
    layers += nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.BatchNorm1d(96), nn.Linear(96, 10)
    model = train(nn.Sequential(*layers), shuffled, 12, rate=5e-3)
    batches = shuffled()
    diagnosis, sick = bt.diagnose(model, batches), accuracy(model)
    require("dropout", diagnosis, sick, accuracy(bt.recalibrate(model, batches)))
    assert bt.diagnose(model, batches).findings == []


# Two values leave a normalization almost no gradient, so renormalization needs three.
@pytest.mark.parametrize(("cure", "size"), [("renorm", 3), ("frozen", 2)])
def test_small_batches(cure, size):
    model = train(classifier(momentum=0.01), lambda: shuffled(size), 4, rate=5e-4)
    diagnosis, sick = bt.diagnose(model, shuffled(size)[:50]), accuracy(model)
    if cure == "renorm":
        bt.configure(model, renorm=(3, 5))
    else:
        bt.configure(bt.recalibrate(model, shuffled()), frozen=True)
    train(model, lambda: shuffled(size), 6, rate=5e-4)
    require("small_batch", diagnosis, sick, accuracy(model))


def test_correlated_batches():
    model = train(classifier(), by_class, 15)
    diagnosis, sick = bt.diagnose(model, by_class()), accuracy(model)
    require("correlated", diagnosis, sick, accuracy(train(model, shuffled, 8)))


def test_layers_that_two_domains_share():
    def both(first, second):
        def loss(model, batch):
            x, labels = batch
            return usual_loss(first, batch) + usual_loss(second, (darker(x), labels))

        return loss

    model = classifier()
    train(model, shuffled, 8, both(model, model))
    diagnosis, sick = bt.diagnose(model, shuffled(), both(model, model)), accuracy(model)
    other = nn.Sequential(
        *(copy.deepcopy(m) if isinstance(m, nn.BatchNorm1d) else m for m in model)
    )
    train(nn.ModuleList([model, other]), shuffled, 4, both(model, other))
    require("shared", diagnosis, sick, min(accuracy(model), accuracy(other, darker)))
