"""Store one file of each kind with the installed bnorm, in a new folder named after its version."""

import json
import pickle
from pathlib import Path

import numpy as np
import own_norms
import small_net
import torch

import bnorm
import bnorm.torch as bt

FOLDER = Path(__file__).with_name(bnorm.__version__)
X, DY = np.random.default_rng(0).standard_normal((2, 4, 3, 5, 5), np.float32)
results = {}


def note(name, **arrays):
    results.update({f"{name}/{key}": np.array(value) for key, value in arrays.items()})


def store_layer(name, save):
    layer = bnorm.BatchNorm(3, "keras", axis=1, ghost=2, renorm=(2, 1))
    layer(X + 1, True)
    save(layer, FOLDER / name)
    note(name, x=X, dy=DY, settings=json.dumps({"ghost": 2, "eps": layer.eps}), eval=layer(X))
    note(name, train=layer(X, True), dx=layer.backward(DY).x)


def store_model(name, model):
    model(torch.tensor(X + 1))
    torch.save(model, FOLDER / name)
    x = torch.tensor(X, requires_grad=True)
    note(name, x=X, settings="{}", eval=model.eval()(x).detach().numpy())
    y = model.train()(x)
    y.backward(dy := y.detach().cos())
    note(name, dy=dy.numpy(), train=y.detach().numpy(), dx=x.grad.numpy())
    note(name, **{f"after/{key}": each.numpy() for key, each in model.named_buffers()})


def store_guarded(name, model):
    model(torch.tensor(X + 1))
    torch.save(bt.fold(model.eval(), x := torch.tensor(X, requires_grad=True)), FOLDER / name)
    y = model(x)
    y.backward(dy := y.detach().cos())
    note(name, x=X, dy=dy.numpy(), eval=y.detach().numpy(), dx=x.grad.numpy(), settings="{}")


FOLDER.mkdir()
torch.manual_seed(0)
store_layer("layer.npz", bnorm.BatchNorm.save)
store_layer("layer.pkl", lambda layer, path: path.write_bytes(pickle.dumps(layer)))
store_model("fused.pt", bt.fuse(small_net.build(), recompute=True))
store_model("configured.pt", bt.configure(bt.fuse(own_norms.build()), "1", ghost=2))
store_model("synchronized.pt", bt.SyncBatchNorm.convert_sync_batchnorm(own_norms.build()))
store_model("reverted.pt", bt.revert(bt.BatchNorm2d(3, activation="silu", renorm=(2, 1))))
store_guarded("guarded.pt", small_net.build())
np.savez(FOLDER / "results.npz", **results)
