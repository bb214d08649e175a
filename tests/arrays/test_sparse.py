import copy
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from oracle import assert_gradient, assert_matches, assert_y, oracle
from rigs import Rig
from support import noise, parameters

import bnorm

ROWS, COLUMNS = [5, 0, 2, 0, 2, 4, 1], [3, 1, 0, 1, 3, 0, 1]
VALUES = np.float32([1, 2, 3, 4, -5, 0, 7])
# Column 2 is empty, (0, 1) is stored twice, one stored value is zero, and nothing is sorted.
COO = sp.coo_array((VALUES, (ROWS, COLUMNS)), shape=(6, 4))
RAGGED = (VALUES, [3, 1, 1, 3, 0, 0, 1], [0, 3, 3, 5, 5, 6, 7])
KINDS = {
    "coo": COO,
    "coo_matrix": sp.coo_matrix(COO),
    "csr": sp.csr_array(RAGGED, shape=(6, 4)),
    "csr_matrix": sp.csr_matrix(RAGGED, shape=(6, 4)),
    "csc": sp.csc_array(RAGGED, shape=(4, 6)).T.tocsc(),
    "csc_unsorted": sp.csc_array(RAGGED, shape=(4, 6)),
    "lil": COO.tolil(),
    "nothing stored": sp.csr_array((6, 4), dtype=np.float32),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [0, 1])
def test_the_dense_result(random, kind, axis):
    x, before = KINDS[kind], copy.deepcopy(KINDS[kind])
    weight, bias = parameters(random, x.shape[axis])
    options = {"dy": noise(random, x.shape), "axis": axis}
    got = Rig("sparse").train(x, weight, bias, **options)
    assert type(got.y) is type(got.grads.x) is np.ndarray
    assert_matches(got, oracle(x.toarray(), weight, bias, **options))
    np.testing.assert_equal(x.data, before.data)


def test_dense_back_ends_decline_and_the_call_falls_back():
    with bnorm.config(prefer=["onednn", "native"]):
        assert bnorm.forward(COO)[1].backend == "sparse"
        rejected = bnorm.explain(COO).rejected
    assert all("x is sparse; it takes dense input only" in why for why in rejected.values())
    with pytest.raises(bnorm.UnsupportedError, match="x is sparse"):
        bnorm.forward(COO, backend="native")


@pytest.mark.parametrize("x", [COO, COO.toarray()], ids=["sparse", "dense"])
def test_sparse_parameters_residual_and_dy(x):
    weight, other = np.float32([2, 0, 0, -1]), KINDS["csr"]
    y, saved = bnorm.forward(x, sp.coo_array(weight), activation="silu", residual=other)
    want = oracle(
        COO.toarray(), weight, dy=other.toarray(), activation="silu", residual=other.toarray()
    )
    assert_y(y, want.y)
    for name, got in bnorm.backward(other, saved)._asdict().items():
        assert_gradient(got, want.grads[name], np.float32)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda t: t.to_sparse(1)]
)
def test_sparse_tensors(convert):
    y, saved = bnorm.forward(convert(torch.from_numpy(COO.toarray())))
    assert (saved.backend, y.layout) == ("sparse", torch.strided)
    assert_y(y.numpy(), oracle(COO.toarray()).y)


@pytest.mark.parametrize("shape", [(4000, 2000), (8, 1_000_000)])
def test_x_is_never_made_dense(shape):
    x = sp.random_array(shape, density=0.001, format="csr", dtype=np.float32, rng=0)
    axis = int(np.argmin(shape))
    y, dx = np.empty(shape, np.float32), np.empty(shape, np.float32)
    tracemalloc.start()
    bnorm.backward(x, bnorm.forward(x, axis=axis, out=y)[1], out=bnorm.Grads(x=dx))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6 < y.nbytes / 10
    assert_y(y, oracle(x.toarray(), axis=axis).y)


def test_an_index_out_of_range_is_an_error():
    x = KINDS["csr"].copy()
    x.indices[0] = 99
    with pytest.raises(bnorm.Error, match="malformed"):
        bnorm.forward(x)
