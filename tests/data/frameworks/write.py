"""Write this folder's files: `python write.py tensorflow`, `keras` or `flax`, each in an
environment that has it. Each `.expected.json` has the arrays and the eps of a file's BatchNorms.
"""

import json
import sys
from pathlib import Path

import numpy as np

HERE, RANDOM = Path(__file__).parent, np.random.default_rng(0)


def record(name, rows):
    rows = [[[float(v) for v in array] for array in arrays] + [eps] for arrays, eps in rows]
    (HERE / f"{name}.expected.json").write_text(json.dumps(rows) + "\n")


def values(count):
    return [np.float32(RANDOM.integers(4, 64, 3) / 16) for _ in range(count)]


def keras_models(keras, prefix):
    layers, norms = keras.layers, []

    def norm(name, eps):
        norms.append(layers.BatchNormalization(name=name, epsilon=eps))
        return norms[-1]

    class Custom(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.norm = norm("hidden", 1e-3)

        def call(self, x):
            return self.norm(x)

    def wrapped(name, *parts):
        x = y = keras.Input((3,))
        for part in parts:
            y = part(y)
        return keras.Model(x, y, name=name)

    def save(name, model, **options):
        for each in norms:
            each.set_weights(values(4))
        (model.save_weights if options else model.save)(str(HERE / f"{prefix}_{name}"), **options)
        record(
            f"{prefix}_{name}", [(n.get_weights(), 1e-3 if options else n.epsilon) for n in norms]
        )
        norms.clear()

    def with_a_shared_backbone():
        backbone = wrapped("backbone", layers.Dense(3), norm("shared", 0.25))
        left, right = (wrapped(n, backbone, norm(f"{n}_norm", 0.5)) for n in ("left", "right"))
        x = keras.Input((3,))
        return keras.Model(x, [left(x), right(x)])

    save("shared.keras", with_a_shared_backbone())
    for suffix in "h5", "keras":
        inner = wrapped("inner", norm("first", 0.25), Custom(), norm("last", 0.5))
        save(f"custom.{suffix}", wrapped("outer", inner, Custom()))
    if prefix == "keras3":
        model = wrapped("cut", norm("a", 1e-3), layers.Dense(3), norm("b", 1e-3))
        save("sharded.weights.json", model, max_shard_size=64 / 2**30)


def flax_model():
    import flax
    import jax

    class Net(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            x = flax.linen.BatchNorm(use_running_average=True)(flax.linen.Dense(3)(x))
            return flax.linen.BatchNorm(use_running_average=True, name="last")(x)

    variables, rows = Net().init(jax.random.key(0), np.ones((1, 3))), []
    for name in "BatchNorm_0", "last":
        rows.append((arrays := values(4), 1e-5))
        variables["params"][name] = dict(zip(("scale", "bias"), arrays[:2], strict=True))
        variables["batch_stats"][name] = dict(zip(("mean", "var"), arrays[2:], strict=True))
    (HERE / "flax.msgpack").write_bytes(flax.serialization.to_bytes({"step": 3, **variables}))
    record("flax.msgpack", rows)


if sys.argv[1] == "flax":
    flax_model()
else:
    import keras

    keras_models(keras, "tf2_13" if sys.argv[1] == "tensorflow" else "keras3")
