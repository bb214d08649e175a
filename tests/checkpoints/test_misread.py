"""Files that could be read as another layer than the one they hold."""

import json
import warnings
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import TensorProto, helper
from support import command
from torch import nn
from torch.nn.utils import parametrize, prune
from writers import FOUR, X, dl4j, dl4j_layer, expected, torch_state

import bnorm

pytestmark = pytest.mark.filterwarnings("ignore:.*does not hold every setting")
WRITERS = {
    ".safetensors": safetensors.numpy.save_file,
    ".bin": lambda state, path: torch.save({k: torch.tensor(v) for k, v in state.items()}, path),
}


def no_warning():
    return warnings.catch_warnings(action="error")


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "kind", [iter, np.array, frozenset, lambda names: dict.fromkeys(names).keys()]
)
def test_fix_gamma_names_layers_in_any_iterable(kind, tmp_path):
    safetensors.numpy.save_file(torch_state("a.") | torch_state("b."), path := tmp_path / "m")
    assert [each.fix_gamma for each in bnorm.read(path, fix_gamma=kind(["b"])).values()] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("dead", "want"), [(1e-5, 3.1623), (1e-7, 3.1466)])
def test_a_dead_channel_shows_whether_dl4j_stored_eps(dead, want, tmp_path):
    layer = dl4j_layer("BatchNormalization", nin=2, nout=2, layerName="bn")
    path = dl4j(
        tmp_path / "m.zip", {"confs": [{"layer": layer}]}, [[1, 1], [0, 0], [0, 0], [dead, 4]]
    )
    with no_warning():
        close(bnorm.read(path)["bn"](np.float32([[0.01, 0]]))[0, 0].round(4), want)


def test_a_pruned_and_a_parametrized_gamma(tmp_path):
    layer = nn.BatchNorm1d(2)
    layer.load_state_dict({k: torch.tensor(v) for k, v in torch_state("").items()}, strict=False)
    model = nn.ModuleDict({"bn": prune.custom_from_mask(layer, "weight", torch.tensor([0, 1]))})
    torch.save(model.state_dict(), path := tmp_path / "m.pt")
    close(bnorm.read(path)["bn"](X), expected(1e-5, gamma=FOUR[0] * [0, 1]))
    parametrize.register_parametrization(prune.remove(layer, "weight"), "weight", nn.Softplus())
    torch.save(model.state_dict(), path)
    with pytest.raises(bnorm.Error, match="Remove the parametrization"):
        bnorm.read(path)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize("has_index", [False, True])
def test_a_shard_that_cuts_a_layer(suffix, cut, has_index, tmp_path):
    items, places = list(torch_state().items()), {}
    paths = [tmp_path / (f"part{n}" if has_index else f"m-0000{n}-of-00002") for n in (1, 2)]
    paths = [each.with_suffix(suffix) for each in paths]
    for path, part in zip(paths, (items[:cut], items[cut:]), strict=True):
        WRITERS[suffix](dict(part), path)
        places |= {name: path.name for name, _ in part}
    if has_index:
        (tmp_path / f"m{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    for path in paths:
        close(bnorm.read(path)["bn"](X), expected(1e-5))
    with_the_mean, other = paths if cut == 3 else paths[::-1]
    other.unlink()
    with pytest.raises(bnorm.Error, match="put the others beside it"):
        bnorm.read(with_the_mean)


def keras_weights(path, groups):
    with h5py.File(path, "w") as file:
        for group, arrays in groups.items():
            for index, values in arrays.items() if isinstance(arrays, dict) else enumerate(arrays):
                file[f"{group}/vars/{index}"] = values
    return path


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_keras_shard_that_cuts_a_layer(cut, tmp_path):
    group, items = "layers/batch_normalization", list(enumerate(FOUR))
    paths = [
        keras_weights(tmp_path / f"m_0000{n}.weights.h5", {group: dict(part)})
        for n, part in enumerate((items[:cut], items[cut:]))
    ]
    close(bnorm.read(paths[1])["batch_normalization"](X), expected(1e-3))
    paths[1].unlink()
    with pytest.raises(bnorm.Error, match="may be cut"):
        bnorm.read(paths[0])


def test_keras_layers_that_are_known_by_an_attribute(tmp_path):
    groups = {"bn1": FOUR[:2], "bn2": FOUR[2:], "auction_net/norm": FOUR, "auc_1": FOUR}
    layers = bnorm.read(keras_weights(tmp_path / "m.weights.h5", groups))
    assert list(layers) == ["auction_net/norm", "bn2"]


def keras_zip(path, config, arrays):
    weights = keras_weights(path.with_suffix(".h5"), {"layers/batch_normalization": arrays})
    layer = {"class_name": "BatchNormalization", "config": {"name": "bn", **config}}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", json.dumps({"config": {"layers": [layer]}}))
        archive.write(weights, "model.weights.h5")
    return path


@pytest.mark.parametrize("axis", [[2], -1])
def test_virtual_batches(axis, tmp_path):
    arrays, config = FOUR.reshape(4, 1, 1, 2), {"axis": axis, "virtual_batch_size": 2}
    for path in keras_zip(tmp_path / "m.keras", config, arrays), tmp_path / "m.h5":
        (layer,) = bnorm.read(path).values()
        close(layer(X), expected(1e-3))


@pytest.mark.parametrize("kind", ["pt", "keras"])
def test_a_flipped_bit(kind, tmp_path):
    if kind == "pt":
        WRITERS[".bin"](torch_state(), path := tmp_path / "m.pt")
    else:
        path = keras_zip(tmp_path / "m.keras", {}, FOUR)
    contents = bytearray(path.read_bytes())
    contents[contents.index(FOUR[3].tobytes()) + 2] ^= 0x40
    path.write_bytes(contents)
    with pytest.raises(bnorm.Error, match="CRC"):
        bnorm.read(path)


def test_check_lists_onnx_nodes_that_are_unresolved(tmp_path):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xsbmv"]
    node = helper.make_node("BatchNormalization", list("xsbmv"), ["y"])
    onnx.save(
        helper.make_model(helper.make_graph([node], "g", inputs, [])), path := tmp_path / "m.onnx"
    )
    assert command("check", path).stdout.startswith("y could not be checked: its scale")
    assert list(json.loads(command("check", path, "--json").stdout)["unresolved"]) == ["y"]
