"""The compiled JSON encoder of allowed codes."""

import json

import msgspec
import numpy as np
import pytest

from sidstream.limits import MAX_CODEBOOK_SIZE
from sidstream.server.code_lists import encode_code_lists


@pytest.mark.parametrize("shape", [(1, 2), (30, 256), (2, MAX_CODEBOOK_SIZE)])
@pytest.mark.parametrize("density", [0, 0.003, 0.5, 1])
def test_the_encoding_equals_that_of_the_index_lists(shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    assert json.loads(msgspec.json.encode(encode_code_lists(mask))) == [np.flatnonzero(row).tolist() for row in mask]
