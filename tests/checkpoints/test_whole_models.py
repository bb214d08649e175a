"""Compiled, scripted and exported models, and pickles of NumPy arrays."""

import pickle
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torchscript
from numpy.testing import assert_allclose
from support import DATA, command
from torch import nn
from writers import FOUR, X, expected, flax, flax_tree, torch_state

import bnorm

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
INPUT = torch.ones(3, 2, 4)


def build():
    norms = nn.BatchNorm1d(2, 1e-3, 0.03), nn.InstanceNorm1d(2, track_running_stats=True)
    model = nn.Sequential(nn.Sequential(*norms), nn.BatchNorm1d(2, 0.05, affine=False)).eval()
    for values in model.state_dict().values():
        values.copy_(torch.randint(1, 9, values.shape))
    return model


def exported(model, path, change=lambda program: program):
    torch.export.save(change(torch.export.export(model, (INPUT,))), path)


def with_a_compiled_child(model, path):
    torch.save(nn.Sequential(torch.compile(model[0]), model[1]), path)


SAVERS = {
    "compiled": lambda model, path: torch.save(torch.compile(model), path),
    "a compiled child": with_a_compiled_child,
    "fx": lambda model, path: torch.save({"net": torch.fx.symbolic_trace(model)}, path),
    "scripted": lambda model, path: torchscript.script(model).save(path),
    "traced": lambda model, path: torchscript.trace(model, INPUT).save(path),
    "exported": exported,
    "decomposed": lambda model, path: exported(model, path, lambda p: p.run_decompositions()),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*TreeSpec")
@pytest.mark.parametrize("how", SAVERS)
def test_each_layer_has_its_own_eps(how, tmp_path):
    model = build()
    if how == "decomposed":  # Its InstanceNorm would have become a BatchNorm.
        del model[0][1]
    SAVERS[how](model, path := tmp_path / "m.pt2")
    layers = bnorm.read(path)
    assert {name: each.eps for name, each in layers.items()} == {"0.0": 1e-3, "1": 0.05}
    assert layers["0.0"].momentum == pytest.approx(0.03)
    for name, layer in layers.items():
        assert_allclose(layer(X), model.get_submodule(name)(torch.tensor(X)).detach(), atol=1e-5)


def test_an_export_of_bnorms_own_operator():
    first = bnorm.read(DATA / "released/baee038/varied.pt2")["0"]
    assert (first.eps, first.activation) == (1e-5, ("leaky_relu", 0.2))


def test_frozen_torchscript(tmp_path):
    from torch.jit._freeze import freeze

    freeze(torchscript.script(build())).save(tmp_path / "m.pt")
    with pytest.raises(bnorm.Error, match="frozen"):
        bnorm.read(tmp_path / "m.pt")


class BatchNormAct1d(nn.BatchNorm1d):
    def __init__(self, act):
        super().__init__(2)
        self.drop, self.act = nn.Identity(), act

    def forward(self, x):
        return self.act(super().forward(x))


def test_a_layer_that_holds_its_activation(tmp_path):
    known = nn.ReLU(), nn.LeakyReLU(0.3), nn.SiLU(), nn.GELU(), nn.Hardswish(), nn.Identity()
    model = nn.Sequential(*map(BatchNormAct1d, (*known, nn.Softsign(), nn.GELU("tanh")))).eval()
    torch.save(model, tmp_path / "m.pt")
    with pytest.warns(match="'6', its module also has the activation Softsign.*'7', .*GELU"):
        layers = bnorm.read(tmp_path / "m.pt")
    x = torch.randn(5, 2)
    for layer, module in zip(layers.values(), model[: len(known)], strict=False):
        assert_allclose(layer(x.numpy()), module(x).detach(), atol=1e-5)


def test_a_layer_without_running_statistics(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), nn.BatchNorm1d(2))
    torch.save(model, tmp_path / "m.pt")
    with pytest.warns(match="'0': it keeps no running statistics"):
        assert [*bnorm.read(tmp_path / "m.pt")] == ["1"]
    torch.save(model[0].state_dict(), tmp_path / "m.pt")
    assert (
        "found no BatchNorm with running statistics" in command("check", tmp_path / "m.pt").stdout
    )


def read_one(path):
    with warnings.catch_warnings(action="ignore"):
        ((name, layer),) = bnorm.read(path).items()
    return name, layer


@pytest.mark.parametrize("protocol", [2, 4, 5, "torch"])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_a_pickle_of_numpy_arrays(protocol, dtype, tmp_path):
    state = {key: values.astype(dtype) for key, values in torch_state().items()}
    whole = {"model": state | {"other": np.array([None, 1])}, "__author__": "x"}
    if protocol == "torch":
        torch.save(whole, tmp_path / "m")
    else:
        (tmp_path / "m").write_bytes(pickle.dumps(whole, protocol))
    assert_allclose(read_one(tmp_path / "m")[1](X), expected(1e-5), rtol=1e-5)


@pytest.mark.parametrize("name", ["m.pdparams", "m.npz"])
def test_paddles_names(name, tmp_path):
    state = dict(zip(("bn.weight", "bn.bias", "bn._mean", "bn._variance"), FOUR, strict=True))
    np.savez(tmp_path / "m.npz", **state)
    names = {"StructuredToParameterName@@": dict.fromkeys(state, "batch_norm_0.w_0")}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(state | names, 4))
    _, layer = read_one(tmp_path / name)
    assert_allclose(layer(X), expected(1e-5), rtol=1e-5)
    assert (layer.momentum, layer.axis) == (0.9, 1)


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_float8(dtype, tmp_path):
    state = {key: torch.tensor([0.5, 2]).to(getattr(torch, dtype)) for key in torch_state()}
    safetensors.torch.save_file(state, tmp_path / "m")
    assert read_one(tmp_path / "m")[1].running_var.tolist() == [0.5, 2]


def test_a_type_that_safetensors_does_not_know(tmp_path):
    header = b'{"a":{"dtype":"F9_NEW","shape":[1],"data_offsets":[0,1]}}'
    (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(bnorm.Error, match="Upgrade safetensors"):
        bnorm.read(tmp_path / "m")


@pytest.mark.parametrize("member", ["m/data.pkl", "configuration.json"])
def test_a_tiny_file_that_expands_is_not_parsed(member, tmp_path):
    with zipfile.ZipFile(tmp_path / "m", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, b"\x80\x04](" + b"}\x94" * 8_500_000 + b"e.")
    with pytest.raises(bnorm.Error, match="expands to 17,000,006 bytes"):
        bnorm.read(tmp_path / "m")


TREE = flax_tree()
PARAMS, STATS = TREE["params"], TREE["batch_stats"]
ZEROS = {"bn": dict.fromkeys(("scale", "bias", "mean", "var"), np.zeros(2, np.float32))}
MOMENTS = {"0": {"mu": {"params": ZEROS, "batch_stats": ZEROS}}}
TREES = {
    "params twice": {"params": {"params": PARAMS}, "batch_stats": STATS, "opt_state": MOMENTS},
    "deeper params": {"params": {"encoder": PARAMS}, "batch_stats": STATS},
    "deeper statistics": {"params": PARAMS, "batch_stats": {"batch_stats": STATS}},
    "all as params": {"params": TREE, "opt_state": MOMENTS},
    "values": {"bn": {key: {"value": a} for key, a in (PARAMS["bn"] | STATS["bn"]).items()}},
}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_flaxs_trees(tree, tmp_path):
    _, layer = read_one(flax(tmp_path / "m", tree))
    assert_allclose(layer(X), expected(1e-5), rtol=1e-5)


@pytest.mark.parametrize(("kept", "lost"), [("scale", "bias"), ("bias", "weight")])
def test_a_layer_of_nnx_with_one_parameter(kept, lost, tmp_path):
    _, layer = read_one(flax(tmp_path / "m", {"bn": STATS["bn"] | {kept: PARAMS["bn"][kept]}}))
    assert getattr(layer, lost) is None


def test_flax_parameters_that_leave_doubt(tmp_path):
    tree = {"params": {"student": PARAMS, "teacher": PARAMS}, "batch_stats": STATS}
    with pytest.raises(bnorm.Error, match="the parameters of 'bn' could be"):
        bnorm.read(flax(tmp_path / "m", tree))
    tree = {"params": {"inner": PARAMS}, "batch_stats": {"inner": STATS} | STATS}
    with warnings.catch_warnings(action="ignore"):
        assert bnorm.read(flax(tmp_path / "m", tree))["bn"].weight is None
