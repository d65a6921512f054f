"""The float16 conversions, against NumPy."""

import numpy as np

from sidstream.core.arrays import normalize_rows
from sidstream.core.kernels.float16 import encode_float16, normalize_to_float16, widen_to_float32


def test_encoding_matches_numpy_bit_for_bit():
    exact = np.arange(0x3C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2), np.float32([1e-44])])
    values = np.concatenate([values, -values])
    bits = np.empty(len(values), np.uint16)
    encode_float16(values, bits)
    assert bits.tobytes() == values.astype(np.float16).tobytes()


def test_normalization_accepts_a_column_major_matrix():
    vectors = np.asfortranarray(np.random.default_rng(0).standard_normal((600, 7)))
    assert np.array_equal(normalize_to_float16(vectors), normalize_rows(vectors).astype(np.float16))


def test_every_finite_value_is_widened_exactly():
    positive = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    values = np.stack([positive, -positive]).T
    assert widen_to_float32(values).tobytes() == values.astype(np.float32).tobytes()
    assert positive.flags.writeable
