"""A few small ones. `make test-models` has the rest."""

import pytest
from architectures import TOLERANCE, hf, measure

SMALL = {"depths": [1, 2], "hidden_sizes": [16, 32], "embedding_size": 8}


@pytest.mark.parametrize(
    ("build", "could"),
    [(hf("ResNetModel", **SMALL), 7), (hf("RegNetModel", groups_width=8, **SMALL), 7)],
)
def test_all_that_could_fuse_does(build, could):
    result = measure(build)
    assert (result.could, result.did) == (could, could)
    assert all(error < TOLERANCE for error in result.errors)
