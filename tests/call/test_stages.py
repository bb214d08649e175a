import numpy as np
import pytest
from oracle import assert_gradient, assert_y, away_from_kinks, oracle
from support import LAYOUTS, noise, parameters

import bnorm
from bnorm.call import stages
from bnorm.definition.activations import parse
from bnorm.definition.operands import GradientMask, Inputs, Options, Sums


@pytest.mark.parametrize("backend", ["native", "reference", "triton"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_four_stages_make_a_whole_call(interpreter, random, backend, layout):
    x, dy, residual = (noise(random, (3, 19, 7, 5), layout=layout) for _ in range(3))
    weight, bias = parameters(random, 19)
    options, silu = {"activation": "silu", "residual": residual}, parse("silu")
    dy = away_from_kinks(dy, x, weight, bias, **options)
    want = oracle(x, weight, bias, dy=dy, **options)
    with bnorm.config(prefer=backend):
        context = stages.moments(Inputs(x, weight, bias), Options())
        y, z = (stages.apply(context, x, residual, activation) for activation in (silu, None))
        context = context.followed_by(silu, True)
        dbias, dweight = sums = stages.gradient_sums(context, x, dy, z, gated=True)
        wanted = GradientMask(frozenset(["x", "residual"]), gated=True)
        grads = stages.input_gradient(context, x, dy, z, wanted, Sums(sums, np.array([105.0])))
    assert_y(y, want.y)
    assert_y(z, want.z)
    for name, got in grads._replace(weight=dweight, bias=dbias)._asdict().items():
        assert_gradient(got, want.grads[name], x.dtype)
