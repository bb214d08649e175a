"""A model's folder: which file is read, and what its `config.json` is trusted for."""

import json

import pytest
import safetensors.numpy
import torch
import transformers as hf
from support import command
from writers import torch_state

import bnorm
from bnorm.checkpoints import reading

SMALL = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
FAMILIES = {
    "EfficientNetModel": SMALL | {"batch_norm_eps": 0.002},
    "MobileNetV1Model": {"depth_multiplier": 0.1, "layer_norm_eps": 0.002},
    "MobileNetV2ForSemanticSegmentation": {"depth_multiplier": 0.1, "layer_norm_eps": 0.002},
    "PatchTSTModel": {"num_hidden_layers": 1, "d_model": 8, "norm_eps": 0.002},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_against_its_real_model(family, tmp_path):
    kind = getattr(hf, family)
    (model := kind(kind.config_class(**FAMILIES[family]))).save_pretrained(tmp_path)
    layers, assumed, *_ = reading.opened(tmp_path)
    known = {name: layer.eps for name, layer in layers.items() if "eps" not in assumed[name]}
    assert known == {name: model.get_submodule(name).eps for name in known}
    assert {name.split(".")[0] for name in layers.keys() - known.keys()} <= {"segmentation_head"}
    assert 0.002 in known.values()


def save(path, value=None, prefix="bn."):
    state = torch_state(prefix)
    state[f"{prefix}running_mean"][:] = value or 0
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file(state, path)
    else:
        torch.save({key: torch.tensor(each) for key, each in state.items()}, path)
    return path


EFFICIENT = '{"model_type": "efficientnet", "batch_norm_eps": 1e-3}'


@pytest.mark.parametrize(
    ("name", "config", "said"),
    [
        ("model.safetensors", '{"model_type": "rt_detr", "batch_norm_eps": 1e-3}', ""),
        ("model.safetensors", '{"lr": 0.1, "teacher": {"bn_eps": 0.01}}', ""),
        ("resnet.safetensors", EFFICIENT, ""),
        ("pytorch_model.bin", "", "config.json is not valid JSON"),
        ("model.safetensors", EFFICIENT.replace("}", ",}"), "config.json is not valid JSON"),
        ("model.safetensors", EFFICIENT.replace("1e-3", '"1e-3"'), "config.json is '1e-3'"),
    ],
)
def test_any_other_eps_is_called_assumed(name, config, said, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.warns(match=f"{said}.*assumed eps=1e-05"):
        assert bnorm.read(save(tmp_path / name))["bn"].eps == 1e-5


def with_index(folder, shard="model-00001-of-00001.safetensors"):
    index = {"weight_map": dict.fromkeys(torch_state(), shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder / shard


def mean_in(folder):
    return bnorm.read(folder, eps=1e-5)["bn"].running_mean[0]


def test_shards_beside_a_whole_file(tmp_path):
    shard = save(with_index(tmp_path), 1)
    assert mean_in(tmp_path) == 1
    save(tmp_path / "model.safetensors", 2)
    with pytest.raises(bnorm.Error, match=r"'model.safetensors', 'model.safetensors.index.json'"):
        bnorm.read(tmp_path)
    shard.unlink()
    save(tmp_path / "pytorch_model.bin", 3)
    assert mean_in(tmp_path) == 2


def test_two_checkpoints_of_other_names(tmp_path):
    save(tmp_path / "last.pth", 1), save(tmp_path / "optimizer.pt", 5)
    assert mean_in(tmp_path) == 1
    save(tmp_path / "first.safetensors")
    with pytest.raises(bnorm.Error, match=r"'first.safetensors', 'last.pth'"):
        bnorm.read(tmp_path)


def test_adapters(tmp_path):
    adapter = tmp_path / "adapter_model.safetensors"
    safetensors.numpy.save_file({"a.lora_A.weight": torch.ones(2).numpy()}, adapter)
    with pytest.raises(bnorm.Error, match="only the adapter"):
        bnorm.read(tmp_path)
    save(tmp_path / "model.pth", 1)
    assert mean_in(tmp_path) == 1
    save(adapter, 2, "base_model.model.bn.")
    with pytest.raises(bnorm.Error, match=r"adapter_model.safetensors' has BatchNorms"):
        bnorm.read(tmp_path)


@pytest.mark.parametrize("broken", [0, 53])
def test_check_fits_a_screen(broken, tmp_path):
    state = {}
    for at in range(53):
        name = f"model.backbone.conv_encoder.model.encoder.stages.{at}.layers.0.{'layer.' * at}bn."
        state |= torch_state(name)
        state[f"{name}running_var"][: at % 4 == 0] = 0
        state[f"{name}running_var"][: at < broken] = -1
    safetensors.numpy.save_file(state, tmp_path / "m")
    lines = command(
        "check", tmp_path / "m", status=min(broken, 1), COLUMNS="80"
    ).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) > 53 if broken else len(lines) <= 24
    assert "\n".join(lines).count("model.backbone") == 1


def test_info_gives_a_reason_half_of_the_screen():
    lines = command("info", COLUMNS="80").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert max(len(line) - len(line.lstrip()) for line in lines) <= 40
