"""A guarded model can be handled like any other, and `revert` makes it a plain one."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchscript
import transformers as hf
from test_fold import ByHand, Net, Padded, X, trained
from test_fold_paths import SkipsOneSample, swallowing
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, same

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")


def build():
    """It has each kind of guard, and a child with a parameter."""
    (learning := NormAct(4)).act = nn.PReLU(4)
    return nn.Sequential(
        *(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
        *(Padded(4, 4, 3, bias=False), learning),
        *(nn.ConvTranspose2d(4, 4, 1), SkipsOneSample(4)),
        *(nn.Conv2d(4, 4, 1), DetrFrozenBatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 1), bt.BatchNorm2d(4, activation="silu")),
        *(nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3)),
    ).eval()


@pytest.fixture
def both():
    stock = trained(build())
    model = bt.fold(copy.deepcopy(stock), X)
    assert bt.report(model) == []
    return stock, model


def test_classes_and_places_stay(both):
    stock, model = both
    assert [type(each) for each in model[:-4]] == [type(each) for each in stock[:-4]]
    assert "BatchNorm2d(folded)" in repr(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_guarded_and_apart(both, duplicate):
    stock, model = both
    other = duplicate(model).double()
    same(other(X.double()).float(), stock(X))
    with pytest.raises(bnorm.Error):
        other[:2](X.double()).sum()
    same(bt.revert(other)(X.double()).float(), model(X))


def test_a_pickle_names_only_what_the_package_lists(both):
    data = pickle.dumps(both[1], protocol=2)
    assert b"cbnorm.torch\n" in data
    assert b"bnorm.torch." not in data


def test_threads():
    model = bt.fold(trained(Net(swallowing)), X)

    def fails(x):
        try:
            model(x)
        except bnorm.Error:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(fails, [X, X[:1]] * 200)] == [False, True] * 200


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_it_compiles_in_one_graph(both, backend):
    stock, model = both
    with torch.no_grad():
        same(torch.compile(model, backend=backend, fullgraph=True)(X), stock(X))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_nothing_of_bnorms(both, strict):
    stock, model = both
    shapes = [{0: torch.export.Dim("n", min=2)}]
    program = torch.export.export(model, (X,), dynamic_shapes=shapes, strict=strict)
    assert "batch_norm" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    assert b"cbnorm" not in file.getvalue()
    x = torch.randn(3, 4, 4, 4)
    same(torch.export.load(file).module()(x), stock(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_it_is_traced_and_after_revert_scripted(both):
    stock, model = both
    same(torchscript.trace(model, X)(X), stock(X))
    small = bt.fold(trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), X)
    with pytest.raises(bnorm.Error, match="revert"):
        torchscript.script(small)
    want = small(X)
    same(torchscript.script(bt.revert(small))(X), want)


def test_revert_leaves_plain_modules_with_the_same_state(both):
    stock, model = both
    state = model.state_dict()
    bt.revert(model)
    assert [type(model[at]) for at in (0, 2, 5, 12)] == [
        nn.Identity,
        nn.Identity,
        nn.PReLU,
        nn.SiLU,
    ]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert b"bnorm." not in pickle.dumps(model)
    same(torch.fx.symbolic_trace(model[:4])(X), stock[:4](X))
    same(model(X), stock(X))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("in_state", [None, "2", "[05]", "1[23]", "*"])
@pytest.mark.parametrize("in_model", [None, "[02]", "*"])
def test_a_state_loads_whichever_pairs_are_left(in_model, in_state, assign):
    stock = trained(build())
    state = bt.fold(copy.deepcopy(stock), X, exclude=in_state).state_dict()
    model = bt.fold(build(), X, exclude=in_model)
    keys, outer = [*state], nn.Sequential(model)
    outer.load_state_dict({f"0.{key}": each for key, each in state.items()}, assign=assign)
    model.load_state_dict(state, assign=assign)
    same(model(X), stock(X))
    assert [*state] == keys


def test_a_state_that_folded_a_layer_which_the_guards_leave():
    stock = trained(Net(conv=nn.Linear(4, 4, bias=False), norm=nn.BatchNorm1d(4)))
    state = bt.fold(copy.deepcopy(stock), X[0, 0]).state_dict()
    model = bt.fold(Net(conv=ByHand(), norm=nn.BatchNorm1d(4)).eval(), X[0, 0])
    model.load_state_dict(state)
    same(model(X[0, 0]), stock(X[0, 0]))


def test_a_state_whose_values_cannot_fold():
    stock = trained(build())
    stock[0].running_mean += 1e4
    model = bt.fold(build(), X)
    model.load_state_dict(stock.state_dict())
    assert [(each.name, "lose digits" in each.reason) for each in bt.report(model)] == [("0", True)]
    same(model(X + 1e4), stock(X + 1e4))


def test_a_part_of_a_state_is_refused_before_anything_is_written(both):
    stock, model = both
    whole = trained(build()).state_dict()
    for keys in ["4.weight"], ["2.running_mean"], [key for key in whole if key != "7.bias"]:
        with pytest.raises(bnorm.Error, match="only a part"):
            model.load_state_dict({key: whole[key] for key in keys}, strict=False)
    with pytest.raises(bnorm.Error, match="only a part"):
        model[2].load_state_dict(stock[2].state_dict(), strict=False)
    model.load_state_dict({}, strict=False)
    same(model(X), stock(X))


def test_the_other_tools_pass_over_a_folded_layer(tmp_path):
    pair = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model = trained(nn.Sequential(pair, nn.ReLU(), nn.BatchNorm2d(4)))
    want = bt.fold(model, X)(X)
    torch.save(model, tmp_path / "model.pt")
    assert [*bnorm.read(tmp_path / "model.pt")] == ["2"]
    bt.configure(bt.fuse(bt.SyncBatchNorm.convert_sync_batchnorm(model)), momentum=0.5)
    assert (type(model[0][1]), model[0][1].momentum) == (nn.BatchNorm2d, 0.1)
    same(model(X), want)
    assert bt.compare(model, X).error < 1e-5
    bt.recalibrate(model, [X])
    assert bt.diagnose(model, [X, X]).findings == []


def test_save_pretrained(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = bt.fold(hf.ResNetForImageClassification(config).eval(), X[:, :3])
    for each in model, model.resnet:
        with pytest.raises(bnorm.Error, match="before you fold"):
            each.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]
