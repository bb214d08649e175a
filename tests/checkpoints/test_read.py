import contextlib
import gzip
import json
import pickle
import shutil
import struct
import warnings
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torchscript
from oracle import BF16
from support import DATA, damaged, python
from writers import (
    FOLDER,
    FOUR,
    X,
    dl4j,
    dl4j_layer,
    expected,
    flax,
    flax_tree,
    mx_array,
    mx_params,
    mx_shape,
    torch_state,
)

import bnorm
import bnorm.torch
from bnorm.checkpoints.formats import zips

RECORDS = sorted(FOLDER.glob("*.npz"))
NORM = dl4j_layer("BatchNormalization", nin=2, nout=2, useLogStd=False, layerName="bn")
pytestmark = pytest.mark.filterwarnings("error")


def close(got, want, limit=1e-6):
    assert np.max(np.abs(np.float64(got) - want) / np.maximum(np.abs(want), 1)) <= limit


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_the_frameworks_own_outputs(record):
    recorded, is_bare = np.load(record), record.stem in ("gluon_parameters", "keras3_bare")
    with pytest.warns(match="assumed eps=") if is_bare else contextlib.nullcontext(()) as warned:
        layers = bnorm.read(FOLDER / str(recorded["checkpoint"]))
    settings = json.loads(str(recorded["layers"]))
    assert (list(layers), len(warned)) == (list(settings), is_bare)
    for name, layer in layers.items():
        x, y = recorded[f"{name}/x"], recorded[f"{name}/y"]
        limit = 3e-3 if x.dtype == np.float16 else 1e-6
        close(layer(x), y, limit)
        held = {key: value for key, value in settings[name].items() if hasattr(layer, key)}
        assert {key: getattr(layer, key) for key in held} == pytest.approx(held)
        module = bnorm.torch.from_layer(layer, x.ndim)
        got = module(torch.from_numpy(x).movedim(layer.axis, 1)).movedim(1, layer.axis)
        close(got.detach().numpy(), y, 2 * limit)


@pytest.mark.parametrize("name", ["keras3.keras", "keras2.h5", "dl4j_built.zip"])
def test_a_file_is_known_by_its_content(name, tmp_path):
    assert list(bnorm.read(shutil.copy(FOLDER / name, tmp_path / "m.onnx"))) == list(
        bnorm.read(FOLDER / name)
    )


def test_the_symbol_file(tmp_path):
    params, symbol = tmp_path / "net-0007.params", FOLDER / "mxnet-symbol.json"
    shutil.copy(FOLDER / "mxnet-0000.params", params)
    with pytest.raises(bnorm.Error, match=r"symbol file, and .*net-symbol\.json cannot be read"):
        bnorm.read(params)
    with pytest.raises(bnorm.Error, match="lacks 'bn1_gamma'"):
        bnorm.read(params, symbol=FOLDER / "mxnet_0_9-symbol.json")
    assert list(bnorm.read(params, symbol=symbol)) == list(bnorm.read(symbol))
    (tmp_path / "net-symbol.json").write_text(symbol.read_text(), "utf-8-sig", newline="\r\n")
    assert len(bnorm.read(params)) == 5
    (tmp_path / "net-symbol.json").write_text(symbol.read_text().replace('"BatchNorm"', '"Own"', 1))
    with pytest.warns(RuntimeWarning, match="uses 'bn_default_moving_var', so 1 in all"):
        assert len(bnorm.read(params)) == 4


@pytest.mark.parametrize("dtype", [np.float64, np.float16, BF16])
def test_mxnet_with_other_arrays_and_a_symbol_from_0_8(dtype, tmp_path):
    start = struct.pack("<Ii", 0xF993FAC9, 2) + mx_shape([3]) + mx_shape([4, 5])
    indexes = b"".join(struct.pack("<i", 6) + mx_shape([n]) for n in (5, 3))
    records = {
        "arg:csr": start + struct.pack("<3i", 1, 0, 0) + indexes + bytes(3 * 4 + 8 * 8),
        "arg:absent": struct.pack("<Iii", 0xF993FAC9, 0, 0),
        "arg:scalar": mx_array(np.array(1, np.float32), 0xF993FACA),
    }
    names = "arg:g", "arg:b", "aux:bn_moving_mean", "aux:bn_moving_var"
    records |= {n: mx_array(a.astype(dtype), 0xF993FACA) for n, a in zip(names, FOUR, strict=True)}
    nodes = [{"op": "null", "name": name, "inputs": []} for name in "xgb"]
    norm = {"op": "BatchNorm", "name": "bn", "inputs": [[0, 0], [1, 0], [2, 0]]}
    norm |= {"param": {"eps": "0.01", "fix_gamma": "0"}, "attr": {"lr_mult": "2"}}
    (tmp_path / "m-symbol.json").write_text(json.dumps({"nodes": [*nodes, norm]}))
    close(bnorm.read(mx_params(tmp_path / "m-0000.params", records))["bn"](X), expected(0.01))


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (dl4j_layer("DenseLayer", nin=3, nout=2, hasLayerNorm=True), 10),
        (dl4j_layer("EmbeddingLayer", nin=3, nout=2, hasBias=False), 6),
        (dl4j_layer("Deconvolution2D", nin=3, nout=2, kernelSize=[2, 2]), 26),
        (
            dl4j_layer(
                "SeparableConvolution2D", nin=3, nout=2, kernelSize=[2, 2], depthMultiplier=2
            ),
            38,
        ),
        (
            dl4j_layer(
                "DepthwiseConvolution2D", nin=1, nout=2, kernelSize=[3, 3], depthMultiplier=2
            ),
            20,
        ),
        (dl4j_layer("misc.FrozenLayer", layer=dl4j_layer("GravesLSTM", nin=3, nout=2)), 54),
        (dl4j_layer("recurrent.SimpleRnn", nin=3, nout=2, hasLayerNorm=True), 16),
        (dl4j_layer("recurrent.Bidirectional", fwd=dl4j_layer("LSTM", nin=3, nout=2)), 96),
        (dl4j_layer("GravesBidirectionalLSTM", nin=3, nout=2), 108),
        (dl4j_layer("CenterLossOutputLayer", nin=3, nout=2), 14),
        (dl4j_layer("misc.ElementWiseMultiplicationLayer", nin=3, nout=3), 6),
        (dl4j_layer("Subsampling1DLayer", kernelSize=[2, 1]), 0),
    ],
)
def test_dl4j_graphs_go_by_their_stored_order(layer, size, tmp_path):
    def vertex(layer):
        return {"@class": "LayerVertex", "layerConf": {"layer": layer}}

    vertices = {"bn": vertex(NORM), "add": {"@class": "ElementWiseVertex"}, "first": vertex(layer)}
    graph = {"vertices": vertices, "topologicalOrderStr": ["in", "first", "bn", "add"]}
    close(bnorm.read(dl4j(tmp_path / "m", graph, [np.ones(size), FOUR]))["bn"](X), expected(1e-5))
    with pytest.raises(bnorm.Error, match=f"{size + 8} parameters, and its vector {size + 9}"):
        bnorm.read(dl4j(tmp_path / "m", graph, [np.ones(size + 1), FOUR]))


def test_dl4j_before_its_beta(tmp_path):
    def graph(**inputs):
        layers = {"bn": {"batchNormalization": {"nin": 2, "nout": 2, "eps": 0.125}}}
        layers["dense"] = {"dense": {"nIn": 1, "nOut": 2}}
        vertices = {n: {"LayerVertex": {"layerConf": {"layer": v}}} for n, v in layers.items()}
        configuration = {"vertices": vertices, "vertexInputs": inputs}
        return dl4j(tmp_path / "m", configuration, [np.ones(4), FOUR], "HEAP", "DOUBLE")

    path = graph(bn=["dense"], dense=["in"])
    with pytest.warns(match="assumed var_includes_eps=True"):
        close(bnorm.read(path)["bn"](X), expected(0))
    close(bnorm.read(path, var_includes_eps=False)["bn"](X), expected(0.125))
    with pytest.raises(bnorm.Error, match="does not store whether the parameters of"):
        bnorm.read(graph(bn=["in"], dense=["in"]))


def test_a_dl4j_layer_of_unknown_size(tmp_path):
    layers = dl4j_layer("CapsuleLayer", layerName="caps"), NORM
    with pytest.raises(bnorm.Error, match=r"'caps' \(.*CapsuleLayer\) is unknown"):
        bnorm.read(dl4j(tmp_path / "m", {"confs": [{"layer": each} for each in layers]}, [FOUR]))


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (0, 2), (1, 1)])
def test_a_dl4j_batch_norm_is_found_from_either_end(before, after, tmp_path):
    layers = [*[dl4j_layer("PReLULayer")] * before, NORM, *[dl4j_layer("Own")] * after]
    values = [np.ones(5 * before), FOUR, np.ones(7 * after)]
    path = dl4j(tmp_path / "m", {"confs": [{"layer": each} for each in layers]}, values)
    if before and after:
        with pytest.raises(bnorm.Error, match="is unknown"):
            bnorm.read(path)
    else:
        close(bnorm.read(path)["bn"](X), expected(1e-5))


def test_a_symbol_that_was_fused_for_mkldnn(tmp_path):
    def variables(names):
        return [{"op": "null", "name": name, "inputs": []} for name in names]

    norm = {"op": "BatchNorm", "name": "bn", "attrs": {"fix_gamma": "False", "eps": "0.5"}}
    inner = [*variables(["data0", "w0"]), {"op": "Convolution", "inputs": [[0, 0], [1, 0]]}]
    inner += [
        *variables(["g0", "b0", "m0", "v0"]),
        norm | {"inputs": [[n, 0] for n in range(2, 7)]},
    ]
    fused = {"op": "_sg_mkldnn_conv", "name": "sg", "inputs": [[n, 0] for n in range(6)]}
    nodes = [*variables(["data", "w", *"gbmv"]), fused | {"subgraphs": [{"nodes": inner}]}]
    (symbol := tmp_path / "m-symbol.json").write_text(json.dumps({"nodes": nodes}))
    records = {f"arg:{name}": mx_array(array) for name, array in zip("gbmv", FOUR, strict=True)}
    close(
        bnorm.read(path := mx_params(tmp_path / "m-0000.params", records))["bn"](X), expected(0.5)
    )
    symbol.write_text(json.dumps({"nodes": [norm | {"inputs": [[7, 0]] * 5}]}))
    with pytest.raises(bnorm.Error, match=r"symbol file .* has a faulty node"):
        bnorm.read(path)


@pytest.mark.parametrize(("given", "values"), [(True, FOUR[0]), (False, FOUR[1])])
def test_keras_weights_with_one_parameter(given, values, tmp_path):
    with h5py.File(path := tmp_path / "m.weights.h5", "w") as file:
        for group, arrays in ("layers/batch_normalization", [values, *FOUR[2:]]), ("norm", FOUR):
            file.update({f"{group}/vars/{n}": array for n, array in enumerate(arrays)})
        file.update({f"layers/layer_normalization/vars/{n}": FOUR[n] for n in range(2)})
        file.update({f"optimizer/vars/{n}": FOUR[n] for n in range(4)})
    with pytest.warns(match=f"scale={given} for 'batch_normalization'"):
        assert list(bnorm.read(path)) == ["batch_normalization", "norm"]
    for scale in True, False:
        layer = bnorm.read(path, eps=0.5, axis=1, scale=scale)["batch_normalization"]
        close(layer(X), expected(0.5, values, 0) if scale else expected(0.5, 1, values))


def test_keras_2_weights_alone(tmp_path):
    with h5py.File(FOLDER / "keras2.h5") as source, h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs.update(source["model_weights"].attrs)
        for name in source["model_weights"]:
            source.copy(f"model_weights/{name}", file)
    with pytest.warns(match="assumed eps=0.001"):
        assert list(bnorm.read(tmp_path / "m.h5")) == list(bnorm.read(FOLDER / "keras2.h5"))


def test_hdf5_that_points_outside_its_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(8))
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        for n in range(4):
            place = f"layers/batch_normalization/vars/{n}"
            file.create_dataset(place, (2,), "f4", external=str(tmp_path / "other"))
    with pytest.raises(bnorm.Error, match="lies in this file"):
        bnorm.read(path)


def test_a_large_member_is_read_where_it_lies(monkeypatch):
    monkeypatch.setattr(zips, "_MOST_COPIED", 0)
    with zipfile.ZipFile(path := FOLDER / "keras3.keras") as archive:
        info = archive.getinfo("model.weights.h5")
        with zips.seekable(path, archive, info) as window, h5py.File(window) as file:
            assert file["layers/batch_normalization/vars/3"].shape == (4,)
            assert (window.seek(-9, 2), window.read(99)) == (
                info.file_size - 9,
                archive.read(info)[-9:],
            )


SAVERS = {
    "safetensors": safetensors.torch.save_file,
    "zip": torch.save,
    "old": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "training": lambda state, path: torch.save({"epoch": 3, "model": state, "lr": [0.1]}, path),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("saver", SAVERS)
def test_state_dicts(saver, dtype, tmp_path):
    state = {k: torch.from_numpy(v).to(dtype) for k, v in torch_state("a.1.").items()}
    state |= {"a.1.num_batches_tracked": torch.tensor(7), "ln.weight": torch.ones(2)}
    SAVERS[saver](state, path := tmp_path / "m.bin")
    with pytest.warns(match="assumed eps=1e-05; momentum=0.1") as warned:
        ((name, layer),) = bnorm.read(path).items()
    assert (name, layer.num_batches_tracked, len(warned)) == ("a.1", 7, 1)
    close(layer(X), expected(1e-5))
    close(bnorm.read(path, eps={"a.1": 0.5})["a.1"](X), expected(0.5))
    with pytest.raises(bnorm.Error, match=r"eps names 'a'; the layers are a\.1"):
        bnorm.read(path, eps={"a": 0.5})


def test_two_models_in_one_checkpoint(tmp_path):
    state = {name: torch.from_numpy(values) for name, values in torch_state().items()}
    torch.save({"model": state, "ema": dict(state)}, tmp_path / "m")
    assert list(bnorm.read(tmp_path / "m", eps=1e-3)) == ["model.bn", "ema.bn"]


def test_onnx_and_a_layers_own_file():
    layers = bnorm.read(DATA / "mxnet_export.onnx", fix_gamma=["bn2"])
    assert [(each.eps, each.fix_gamma) for each in layers.values()] == [(1e-6, False), (1e-3, True)]
    assert list(bnorm.read(DATA / "layer-v1.npz")) == ["layer-v1"]


def write_large(kind, path, values):
    state = {"big": values, **torch_state()}
    if kind == "mxnet":
        mx_params(path, {name: mx_array(array) for name, array in state.items()})
    elif kind == "dl4j":
        first = dl4j_layer("DenseLayer", nin=values.size, nout=1, hasBias=False)
        dl4j(path, {"confs": [{"layer": first}, {"layer": NORM}]}, [values, FOUR])
    elif kind in ("zip", "old"):
        SAVERS[kind]({name: torch.from_numpy(array) for name, array in state.items()}, path)
    elif kind == "flax":
        flax(path, {"big": values, **flax_tree()})
    elif kind == "safetensors":
        safetensors.numpy.save_file(state, path)
    else:
        node = onnx.helper.make_node("BatchNormalization", ["x", *list(state)[1:]], ["bn"])
        tensors = [onnx.numpy_helper.from_array(array, name) for name, array in state.items()]
        x = onnx.helper.make_tensor_value_info("x", 1, [3, 2])
        graph = onnx.helper.make_graph([node], "g", [x], [], tensors)
        onnx.save(onnx.helper.make_model(graph), path, save_as_external_data=kind == "external")


@pytest.mark.parametrize(
    "kind", ["mxnet", "dl4j", "safetensors", "zip", "old", "flax", "onnx", "external"]
)
@pytest.mark.one_in(3)
@pytest.mark.linux
def test_only_the_arrays_that_are_needed_are_read(kind, tmp_path):
    write_large(kind, path := tmp_path / "m", np.zeros(30_000_000, np.float32))
    code = f"""
        import bnorm
        print(bnorm.read({str(path)!r}, eps=1e-3)["bn"].running_var)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    values, kilobytes = python(code).stdout.splitlines()
    assert values == "[4.   0.25]"
    assert int(kilobytes) < 115_000


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"hello", "not a checkpoint of"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML or XML page"),
        (gzip.compress(b"weights"), "an archive. Unpack it"),
        (pickle.dumps({"a": 1}), "a plain pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (struct.pack("<3Q", 0x112, 0, 2**40), "the limit is"),
        *(
            ((FOLDER / name).read_bytes()[:-400], "truncated")
            for name in ("keras2.h5", "keras3.keras", "dl4j_built.zip", "mxnet-0000.params")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(contents, cause, tmp_path):
    (tmp_path / "m").write_bytes(contents)
    with pytest.raises(bnorm.Error, match=cause):
        bnorm.read(tmp_path / "m")


def test_what_is_no_file(tmp_path):
    for path, cause in (
        (tmp_path, "a folder with no checkpoint"),
        (tmp_path / "m", "No such file"),
        (3, "type int"),
    ):
        with pytest.raises(bnorm.Error, match=cause):
            bnorm.read(path)


def test_limits(tmp_path):
    torch.save({"bn.running_mean": torch.zeros(1).expand(2**40)}, tmp_path / "m")
    with pytest.raises(bnorm.Error, match="pass the limit"):
        bnorm.read(tmp_path / "m")
    with zipfile.ZipFile(tmp_path / "m", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("configuration.json", "[" * 10**6)
    with pytest.raises(bnorm.Error, match="nested too deeply"):
        bnorm.read(tmp_path / "m")


@pytest.mark.parametrize("times", [1, pytest.param(30, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("m-0000.params", 300),
        ("m-symbol.json", 300),
        ("configuration.json", 300),
        ("coefficients.bin", 300),
        ("m.safetensors", 200),
        ("m.pt", 300),
        ("old.pt", 600),
        ("m.pkl", 300),
        ("data.pkl", 200),
        ("batchnorm.py", 100),
        ("model.json", 200),
        ("model_weights_config.json", 200),
        ("m.msgpack", 300),
        ("m.safetensors.index.json", 100),
        ("m.onnx", 8),
        ("keras2.h5", 6),
        ("keras3_bare.weights.h5", 6),
    ],
)
@pytest.mark.one_in(4)
def test_damage_is_an_error(name, count, times, tmp_path):
    for source, target in (
        ("mxnet-0000.params", "m-0000.params"),
        ("mxnet-symbol.json", "m-symbol.json"),
    ):
        shutil.copy(FOLDER / source, tmp_path / target)
    for source in FOLDER / "keras2.h5", FOLDER / "keras3_bare.weights.h5":
        shutil.copy(source, tmp_path)
    shutil.copy(DATA / "mxnet_export.onnx", tmp_path / "m.onnx")
    shutil.unpack_archive(FOLDER / "dl4j_built.zip", tmp_path)
    safetensors.numpy.save_file(torch_state(), tmp_path / "m.safetensors")
    SAVERS["zip"](torch.nn.BatchNorm1d(2).state_dict(), tmp_path / "m.pt")
    SAVERS["old"](torch.nn.Sequential(torch.nn.BatchNorm1d(2)), tmp_path / "old.pt")
    flax(tmp_path / "m.msgpack", flax_tree())
    index = {"weight_map": dict.fromkeys(torch_state(), "m.safetensors")}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"model": torch_state()}, 2))
    members, outcomes = {each: each for each in ("configuration.json", "coefficients.bin")}, set()
    if name in ("data.pkl", "batchnorm.py", "model.json", "model_weights_config.json"):
        # A zip's checksums would hide the damage from the parsers, so a member is damaged.
        norm, file = torch.nn.BatchNorm1d(2).eval(), tmp_path / "whole.pt2"
        if name.endswith("json"):
            torch.export.save(torch.export.export(norm, (torch.ones(3, 2),)), file)
        else:
            with warnings.catch_warnings(action="ignore"):
                torchscript.script(norm).save(file)
        with zipfile.ZipFile(file) as archive:
            members = {name if n.endswith(f"/{name}") else n: n for n in archive.namelist()}
            archive.extractall(tmp_path)
        shutil.copy(tmp_path / members[name], tmp_path / name)
    for contents in damaged((tmp_path / name).read_bytes(), count * times):
        (path := tmp_path / name).write_bytes(contents)
        if name in members:
            with zipfile.ZipFile(path := tmp_path / "m.zip", "w") as archive:
                for each, inside in members.items():
                    archive.write(tmp_path / each, inside)
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(type(bnorm.read(path)))
        except bnorm.Error:
            outcomes.add(bnorm.Error)
    # Damaged source text only leaves a setting to be assumed.
    assert outcomes | {bnorm.Error if name.endswith(".py") else dict} == {dict, bnorm.Error}
