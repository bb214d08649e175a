"""Checkpoints as training runs, hubs and other frameworks really leave them."""

import argparse
import collections
import json
import os
import pathlib
import pickle
import shutil
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from numpy.testing import assert_allclose
from oracle import BF16
from support import DATA, python
from torch import nn
from twins import NormAct
from writers import FOUR, X, expected, flax, flax_tree, torch_state

import bnorm
import bnorm.torch as bt
from bnorm.checkpoints import health

pytestmark = pytest.mark.filterwarnings("ignore:.*does not hold every setting")
WAYS = [
    {},
    {"pickle_protocol": 4},
    {"pickle_protocol": 5},
    {"_use_new_zipfile_serialization": False},
    {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
]


def tensors(prefix="bn."):
    return {name: torch.from_numpy(values) for name, values in torch_state(prefix).items()}


def gives_four(layer, eps=1e-5):
    assert_allclose(layer(X), expected(eps), rtol=1e-5)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_other_objects_are_skipped_and_never_run(way, tmp_path):
    others = {
        "score": np.float64(0.9),
        "history": np.ones((3, 2)),
        "arguments": argparse.Namespace(lr=0.1, where=pathlib.Path("runs")),
        "kinds": {nn.ReLU, frozenset({1})},
        ("a", 1): collections.defaultdict(list, a=[b"bytes", 1j, 2**70]),
        "mark": LeavesAMark(tmp_path / "mark"),
        "sparse": torch.eye(2).to_sparse(),
        "complex": torch.ones(2, dtype=torch.complex128),
    }
    others["itself"] = others
    torch.save({**others, "state_dict": tensors()}, path := tmp_path / "last.ckpt", **way)
    gives_four(bnorm.read(path)["bn"])
    assert not (tmp_path / "mark").exists()


def test_nothing_is_imported_not_even_pytorch(tmp_path):
    (tmp_path / "theirs.py").write_text("open(__file__ + '.mark', 'w')\nclass Run: pass")
    sys.path.insert(0, str(tmp_path))
    torch.save({"run": __import__("theirs").Run(), "model": tensors()}, tmp_path / "m")
    sys.path.pop(0), sys.modules.pop("theirs"), (tmp_path / "theirs.py.mark").unlink()
    code = f"""
        import sys, bnorm
        print(*bnorm.read({str(tmp_path / "m")!r}, eps=1e-5), "torch" in sys.modules)
    """
    assert python(code, PYTHONPATH=str(tmp_path)).stdout == "bn False"
    assert not (tmp_path / "theirs.py.mark").exists()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_whole_model_has_its_settings(way, tmp_path):
    norms = nn.BatchNorm1d(2, 1e-3, 0.03), nn.BatchNorm1d(2, 0.5, None, affine=False), NormAct(2)
    own = bt.BatchNorm1d(2, convention="mxnet", activation=("leaky_relu", 0.5), axis=-1)
    model = nn.Sequential(
        nn.Sequential(*norms), nn.InstanceNorm1d(2, track_running_stats=True), own
    )
    for values in model.state_dict().values():
        values.copy_(torch.randint(1, 9, values.shape))
    torch.save({"model": bt.fuse(model).half(), "epoch": -1}, tmp_path / "best.pt", **way)
    layers = bnorm.read(tmp_path / "best.pt")
    assert {name: (each.eps, each.momentum) for name, each in layers.items()} == {
        **{"0.0": (1e-3, 0.03), "0.1": (0.5, None), "0.2": (1e-5, 0.1), "2": (1e-3, 0.9)}
    }
    for name in "0.0", "0.1", "2":
        want = model.float().eval().get_submodule(name)(torch.from_numpy(X))
        assert_allclose(layers[name](X), want.detach().numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_types(dtype, save, tmp_path):
    save({name: each.to(dtype) for name, each in tensors().items()}, tmp_path / "m")
    gives_four(bnorm.read(tmp_path / "m")["bn"])


def test_views_and_a_zip_that_was_packed_again(tmp_path):
    block = torch.from_numpy(FOUR.T.copy())
    torch.save(dict(zip(torch_state(), block.unbind(1), strict=True)), tmp_path / "m")
    with (
        zipfile.ZipFile(tmp_path / "m") as old,
        zipfile.ZipFile(tmp_path / "n", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in "mn":
        gives_four(bnorm.read(tmp_path / name)["bn"])


def test_running_means_that_are_no_batch_norm(tmp_path):
    others = {"loss.running_mean": torch.ones(()), "loss.running_var": torch.ones(())}
    others |= {"inputs.running_mean": torch.ones(2), "inputs.running_std": torch.ones(2)}
    torch.save(others | tensors() | {"running_mean": torch.ones(())}, tmp_path / "m")
    assert list(bnorm.read(tmp_path / "m")) == ["bn"]


def as_editors_save(path):
    """Yield after each rewriting of a JSON file."""

    def reordered(pairs):
        return dict(reversed(pairs))

    text = json.dumps(json.loads(path.read_text(), object_pairs_hook=reordered), indent=2)
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(text, encoding, newline="\r\n")
        yield


@pytest.mark.parametrize("size", ["1GB", "100KB"])
def test_the_folder_of_save_pretrained(size, tmp_path):
    model = hf.MobileNetV1Model(hf.MobileNetV1Config(depth_multiplier=0.25, layer_norm_eps=0.01))
    model.save_pretrained(tmp_path, max_shard_size=size)

    def found(path=tmp_path):
        return [(name, layer.eps) for name, layer in bnorm.read(path).items()]

    assert sorted(first := found()) == sorted((entry.name, 0.01) for entry in bt.report(model))
    for path in tmp_path.glob("*.json"):
        for _ in as_editors_save(path):
            assert found() == first
    if size == "100KB":
        assert found(tmp_path / "model.safetensors.index.json") == first
        last = max(tmp_path.glob("*.safetensors"))
        last.write_text("version https://git-lfs.github.com/spec/v1")
        with pytest.raises(bnorm.Error, match="Git LFS pointer"):
            found()
        last.unlink()
        with pytest.raises(bnorm.Error, match="is missing"):
            found()


def test_shards_of_pytorch_that_cut_a_layer(tmp_path):
    places = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(tensors())}
    for shard in set(places.values()):
        torch.save({n: t for n, t in tensors().items() if places[n] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    gives_four(bnorm.read(tmp_path)["bn"])


@pytest.mark.parametrize(
    "record", sorted((DATA / "frameworks").glob("*.expected.json")), ids=lambda path: path.stem
)
def test_files_that_the_frameworks_wrote(record):
    layers = bnorm.read(record.with_name(record.name.removesuffix(".expected.json"))).values()
    arrays = ([each.weight, each.bias, each.running_mean, each.running_var] for each in layers)
    found = [[*np.array(a).tolist(), layer.eps] for a, layer in zip(arrays, layers, strict=True)]
    assert sorted(found) == sorted(json.loads(record.read_text()))


def test_keras_folders(tmp_path):
    shutil.unpack_archive(DATA / "frameworks/keras3_shared.keras", tmp_path / "open", "zip")
    assert [each.eps for each in bnorm.read(tmp_path / "open").values()] == [0.25, 0.5, 0.5]
    for path in (DATA / "frameworks").glob("keras3_sharded*[5n]"):
        shutil.copy(path, tmp_path)
    for _ in as_editors_save(tmp_path / "keras3_sharded.weights.json"):
        assert list(bnorm.read(tmp_path)) == ["a", "b"]


def flat(tree, sign, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        n: v for k, each in tree.items() for n, v in flat(each, sign, prefix + k + sign).items()
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda tree, path: np.savez(path, **flat(tree, "/")),
        lambda tree, path: safetensors.numpy.save_file(flat(tree, "."), path),
        lambda tree, path: flax(path, tree),
    ],
    ids=["npz", "safetensors", "msgpack"],
)
def test_flax(save, tmp_path):
    tree, path = flax_tree(), tmp_path / "m.npz"
    tree["params"]["LayerNorm_0"] = {"scale": FOUR[0], "bias": FOUR[1]}
    tree["params"]["bn"]["scale"] = FOUR[0].astype(BF16)
    save(tree, path)
    ((name, layer),) = bnorm.read(path).items()
    assert (name, layer.convention, layer.axis, layer.momentum) == ("bn", "flax", -1, 0.99)
    gives_four(layer)
    del tree["params"]["bn"]["scale"]
    save({"state": tree}, path)
    assert_allclose(next(iter(bnorm.read(path).values()))(X), expected(1e-5, gamma=1), atol=1e-5)
    save({"batch_stats": tree["batch_stats"]}, path)
    with pytest.raises(bnorm.Error, match="without params"):
        bnorm.read(path)


def keras_1(path):
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = [b"bn"]
        names = [f"bn_{role}" for role in ("gamma", "beta", "running_mean", "running_std")]
        file.create_group("bn").update(zip(names, FOUR, strict=True))
        file["bn"].attrs["weight_names"] = [name.encode() for name in names]


def distributed(path):
    dcp.save(tensors(), checkpoint_id=path, no_dist=True)


def hard_linked(path):
    model = onnx.load(DATA / "mxnet_export.onnx")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    os.link(path.with_name("data"), path.with_name("again"))


def older_export(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("serialized_exported_program.json", "{}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "said"),
    [
        (keras_1, "from Keras 1"),
        (distributed, "dcp_to_torch"),
        (lambda path: distributed(path.parent) or path.parent / "__0_0.distcp", "dcp_to_torch"),
        (lambda path: torch.save({"_flat_param": torch.ones(3)} | tensors(), path), "FSDP's flat"),
        (hard_linked, "several hard links"),
        (older_export, "torch.export.load"),
        (lambda path: path.write_bytes(pickle.dumps(tensors())) and None, "a plain pickle"),
        (
            lambda path: torch.save({k: v.to_sparse() for k, v in tensors().items()}, path),
            "no dense",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_gets_its_true_name(write, said, tmp_path):
    path = write(tmp_path / "m.pt2") or tmp_path / "m.pt2"
    with pytest.raises(bnorm.Error, match=said) as error:
        bnorm.read(path)
    assert "damaged" not in str(error.value).replace(str(tmp_path), "")


def with_pickle(path, contents):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("m/data.pkl", contents)
    return path


def test_pickles_that_are_made_to_hurt(tmp_path):
    nested, doubled = [], ()
    for _ in range(200):
        nested, doubled = [nested], (doubled, doubled)
    with pytest.raises(bnorm.Error, match="nests more than 100 deep"):
        bnorm.read(with_pickle(tmp_path / "m", pickle.dumps(nested)))
    as_a_key = b"}" + pickle.dumps(doubled, 2)[2:-1] + b"Ns."
    vast_memo, vast_bytes = b"}r\xff\xff\xff\x7f.", b"\x8e" + bytes(7) + b"\x7f"
    assert bnorm.read(with_pickle(tmp_path / "m", as_a_key)) == {}
    assert bnorm.read(with_pickle(tmp_path / "m", vast_memo)) == {}
    with pytest.raises(bnorm.Error, match="truncated"):
        bnorm.read(with_pickle(tmp_path / "m", vast_bytes))
    with pytest.raises(bnorm.Error, match="nests more than 100 deep"):
        (tmp_path / "m").write_bytes(b"\x81\xa1a" * 200 + b"\xc0"), bnorm.read(tmp_path / "m")


def kinds(layer):
    return {(each.level, each.kind) for each in health.findings(layer) if each.kind[:3] != "eps"}


def test_statistics_that_cannot_have_settled(random):
    layer = bnorm.BatchNorm(2)
    for _ in range(2):
        layer(random.normal(3, 0.1, (8, 2)), True)
    assert kinds(layer) == {("warning", "unsettled")}
    layer.running_var[...] = 0.01  # It has been recalibrated.
    assert kinds(layer) == set()
    layer.momentum = 0
    assert kinds(layer) == {("warning", "unsettled")}


def test_dead_channels_beside_live_ones_are_no_fault_of_the_scale():
    layer = bnorm.BatchNorm(4)
    layer.running_var[...] = 0, 0, 0, 2
    assert kinds(layer) == {("note", "small_variance")}


def test_a_failed_save_names_the_users_file(tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        bnorm.BatchNorm(2).save(tmp_path / "absent/layer.npz")
    assert error.value.filename == str(tmp_path / "absent/layer.npz")
