"""Sketches: the vectors of at most `MAX_SCAN_DIMENSION` dimensions that the IVF index clusters and scans.

A narrow vector is its own sketch. A wide one is reduced by a count sketch, a sparse random projection that preserves
distances to about 7%. Unlike principal axes it does not depend on the data, so a drifting catalog cannot outdate it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Ints
from sidstream.core.kernels.jit import njit

MAX_SCAN_DIMENSION = 512
SKETCH_DIMENSION = 384


class Sketches(NamedTuple):
    """The sketches by slot. One minus half the squared distance of two is their dot product plus both biases.

    Attributes:
        values: int8 [slots, width], where `width` is a multiple of `STEP_BYTES`.
        scales, biases: [slots]. A sketch is its values times its scale.
    """

    values: NDArray[np.int8]
    scales: Floats
    biases: Floats

    def reconstruct(self, slots: Ints) -> Floats:
        """Return the dequantized sketches, [slots, width]."""
        vectors = self.values[slots].astype(np.float32)
        vectors *= self.scales[slots, None]
        return vectors

    def sum_by_label(self, slots: Ints, labels: Ints, label_count: int) -> Floats:
        """Return the sum of each label's sketches, [label_count, width]."""
        return _sum_by_label(self.values, self.scales, slots.astype(np.int64), labels.astype(np.int64), label_count)


def create_sketch_signs(dimension: int) -> Floats:
    """Return the count sketch's sign for each dimension, or an empty array if vectors are their own sketches."""
    count = dimension if dimension > MAX_SCAN_DIMENSION else 0
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


@njit(cache=True, nogil=True, fastmath=True)
def compute_sketch(vector: Floats, signs: Floats, sketch: Floats) -> None:
    """Write to `sketch` the sums of `vector * signs` by dimension modulo `len(sketch)`."""
    sketch[:] = 0
    for start in range(0, len(vector), len(sketch)):
        chunk = vector[start : start + len(sketch)]
        chunk_signs = signs[start : start + len(sketch)]
        for axis in range(len(chunk)):
            sketch[axis] += chunk[axis] * chunk_signs[axis]


@njit(cache=True, nogil=True, fastmath=True)
def _sum_by_label(values: NDArray[np.int8], scales: Floats, slots: Ints, labels: Ints, label_count: int) -> Floats:
    sums = np.zeros((label_count, values.shape[1]), np.float32)
    for index, slot in enumerate(slots):
        total = sums[labels[index]]
        vector = values[slot]
        scale = scales[slot]
        for axis in range(len(total)):
            total[axis] += scale * np.float32(vector[axis])
    return sums
