"""The live items' unit vectors in int8: a quarter of the memory of float32, and of the time to scan it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Ints, Mask, Matrix, ensure_capacity
from sidstream.core.groups import NONE
from sidstream.core.index.sketches import SKETCH_DIMENSION, Sketches, compute_sketch, create_sketch_signs
from sidstream.core.kernels.float16 import decode_float16, get_float16_bits
from sidstream.core.kernels.int8_dot import STEP_BYTES
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.quantization import quantize_vector
from sidstream.errors import Unavailable

Float16Vectors = NDArray[np.float16]
# Like `ensure_capacity`. The writer's maps the array to a file, and raises Unavailable if the disk is full.
GrowFunction = Callable[[NDArray[np.int8], int], NDArray[np.int8]]

# Up to this many free slots never trigger `shrink_storage()`.
MIN_FREE_SLOTS = 1000
# Rounding to bfloat16 or int8 moves a vector far less than this distance, which is a cosine of 0.999.
_ROUNDING_TOLERANCE = 0.045
# A dimension is an outlier if its mean exceeds this multiple of the median magnitude of all values.
_OUTLIER_RATIO = 12
# Outlier dimensions are detected again each time the count of stored vectors has doubled, up to this count.
_OUTLIER_SAMPLE_SIZE = 256


class VectorStore:
    """The vector store. Row ids are permanent. A slot is allocated on insert, and freed for reuse on delete.

    Some models give all vectors a few outlier dimensions, which would leave the others only a few quantization
    levels. So a slot holds its vector minus `offset`, which is the mean in those dimensions and zero elsewhere.

    Attributes:
        values: int8 [slots, dimension padded with zeros to a multiple of `STEP_BYTES`].
        scales: [slots]. A vector is its int8 values times its scale, plus `offset`.
        biases: [slots]. A cosine is the dot product of the scaled values plus both biases. Zero without an offset.
        is_wide: whether `sketches` are count sketches, and not these three arrays.
    """

    def __init__(self, dimension: int, grow_storage: GrowFunction = ensure_capacity) -> None:
        self.dimension = dimension
        self._grow_storage = grow_storage
        self.values = np.zeros((0, dimension + -dimension % STEP_BYTES), np.int8)
        self.scales = np.zeros(0, np.float32)
        self.biases = np.zeros(0, np.float32)
        self._sketch_signs = create_sketch_signs(dimension)
        self.is_wide = len(self._sketch_signs) > 0
        self.sketches = Sketches(
            np.zeros((0, SKETCH_DIMENSION), np.int8) if self.is_wide else self.values, self.scales, self.biases
        )
        self.offset = np.zeros(dimension, np.float32)
        self.has_offset = False
        self.slot_of_row = np.zeros(0, np.int32)
        self.row_of_slot = np.zeros(0, np.int32)
        self._write_count = 0
        self._write_count_at_detection = 0
        # By slot: the distance moved, in steps within the rounding tolerance, since the vector counted as changed.
        self._drift = np.zeros(0, np.float32)
        # A stack, initially with the lowest slot on top.
        self._free_slots = np.zeros(0, np.int32)
        self._free_count = 0

    @property
    def capacity(self) -> int:
        return len(self.scales)

    def __len__(self) -> int:
        return self.capacity - self._free_count

    def __getitem__(self, rows: Ints) -> Floats:
        return self.reconstruct(self.slot_of_row[rows])

    def reconstruct(self, slots: Ints) -> Floats:
        """Return the dequantized vectors, [slots, dimension]."""
        vectors = self.values[slots, : self.dimension].astype(np.float32)
        vectors *= self.scales[slots, None]
        if self.has_offset:
            vectors += self.offset
        return vectors

    def get_squared_norms(self, slots: Ints) -> Floats:
        """Return the squared norms of the vectors minus `offset`. Squared distances shrink by this factor."""
        return np.maximum(1 - 2 * self.biases[slots], np.float32(1e-7))

    def to_matrix(self, row_count: int) -> Matrix:
        """Return each row's direction, int8 or float16 [row_count, dimension]. A row without a vector is zero."""
        matrix = np.zeros((row_count, self.dimension), np.float16 if self.has_offset else np.int8)
        slots = np.flatnonzero(self.row_of_slot != NONE)
        for chunk in np.array_split(slots, len(slots) // 4096 + 1):
            matrix[self.row_of_slot[chunk]] = (
                self.reconstruct(chunk) if self.has_offset else self.values[chunk, : self.dimension]
            )
        return matrix

    def ensure_capacity(self, count: int) -> None:
        """Ensure that `count` slots are free.

        Raises:
            Unavailable: if the storage cannot grow. The store is then unchanged.
        """
        if count > self._free_count:
            slot_count = len(self) + count
            capacity = len(ensure_capacity(self.scales, slot_count))
            try:
                self._grow_values(capacity)
            except Unavailable:
                # Without spare slots, a restart needs no more disk space than the last process had.
                capacity = slot_count
                self._grow_values(capacity)
            self._map_terms(lambda terms: ensure_capacity(terms, slot_count)[:capacity])
            self._drift = ensure_capacity(self._drift, slot_count)[:capacity]
            self.row_of_slot = ensure_capacity(self.row_of_slot, slot_count, NONE)[:capacity]
            free_slots = np.flatnonzero(self.row_of_slot == NONE)[::-1]
            self._free_slots = np.resize(free_slots.astype(np.int32), self.capacity)
            self._free_count = len(free_slots)

    def allocate_slots(self, rows: Ints) -> None:
        """Allocate a slot, in order, to each of the distinct `rows` that has none."""
        self.slot_of_row = ensure_capacity(self.slot_of_row, int(rows.max(initial=NONE)) + 1, NONE)
        new_rows = rows[self.slot_of_row[rows] == NONE]
        self.ensure_capacity(len(new_rows))
        self._free_count -= len(new_rows)
        slots = self._free_slots[self._free_count : self._free_count + len(new_rows)][::-1]
        self.slot_of_row[new_rows] = slots
        self.row_of_slot[slots] = new_rows

    def put(self, rows: Ints, vectors: Float16Vectors) -> None:
        """Store the unit `vectors` [rows, dimension] of distinct `rows`."""
        self.allocate_slots(rows)
        self._write_count += len(rows)
        detected_at = self._write_count_at_detection
        if len(rows) and detected_at < _OUTLIER_SAMPLE_SIZE and self._write_count >= 2 * detected_at:
            self._update_offset(vectors)
        self._write_slots(self.slot_of_row[rows], vectors)

    def replace_vectors(self, rows: Ints, vectors: Float16Vectors) -> tuple[Mask, Floats]:
        """Replace the vectors of distinct live `rows`.

        Returns:
            Which vectors have changed by more than rounding, and the L2 distance that each has moved.
        """
        slots = self.slot_of_row[rows]
        differences = self.reconstruct(slots)
        self.put(rows, vectors)
        differences -= self.reconstruct(slots)
        distances = np.sqrt(np.einsum("ij,ij->i", differences, differences))
        drift = self._drift[slots] + distances / np.sqrt(self.get_squared_norms(slots))
        is_changed = drift > _ROUNDING_TOLERANCE
        self._drift[slots] = np.where(is_changed, 0, drift)
        return is_changed, distances

    @contextmanager
    def put_temporarily(self, rows: Ints, vectors: Float16Vectors) -> Iterator[None]:
        """Store `vectors` under unused `rows` for the duration of the block, so that they can be queries."""
        self.allocate_slots(rows)
        try:
            self._write_slots(self.slot_of_row[rows], vectors)
            yield
        finally:
            # In reverse, which restores the stack of free slots.
            self.free_vectors(rows[::-1])

    def free_vectors(self, rows: Ints) -> None:
        """Delete the vectors of distinct `rows`."""
        slots = self.slot_of_row[rows]
        self.slot_of_row[rows] = NONE
        self.row_of_slot[slots] = NONE
        self._free_slots[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)
        self._drift[slots] = 0

    def shrink_storage(self) -> bool:
        """Compact the storage if most slots are free. Return whether it did, which renumbers the slots."""
        if self._free_count <= 2 * len(self) + MIN_FREE_SLOTS:
            return False
        used_slots = np.flatnonzero(self.row_of_slot != NONE)
        matrices = [self.values, self.sketches.values] if self.is_wide else [self.values]
        try:
            compacted = [self._grow_storage(np.zeros_like(matrix[:0]), len(used_slots)) for matrix in matrices]
        except Unavailable:
            return False
        for matrix, target in zip(matrices, compacted, strict=True):
            # In any other mode, NumPy would first gather all the vectors in memory.
            matrix.take(used_slots, axis=0, out=target[: len(used_slots)], mode="clip")
        self.values = compacted[0]
        self.sketches = self.sketches._replace(values=compacted[-1])
        self._map_terms(lambda terms: terms[used_slots])
        self._drift = self._drift[used_slots]
        self.row_of_slot = self.row_of_slot[used_slots]
        self.slot_of_row[self.row_of_slot] = np.arange(len(used_slots))
        self._free_slots = np.zeros(len(used_slots), np.int32)
        self._free_count = 0
        return True

    def _grow_values(self, capacity: int) -> None:
        self.values = self._grow_storage(self.values, capacity)
        values = self._grow_storage(self.sketches.values, capacity) if self.is_wide else self.values
        self.sketches = self.sketches._replace(values=values)

    def _map_terms(self, function: Callable[[Floats], Floats]) -> None:
        """Replace the scales and biases of the vectors and of their sketches with the results of `function`."""
        self.scales = function(self.scales)
        self.biases = function(self.biases)
        terms = map(function, self.sketches[1:]) if self.is_wide else (self.scales, self.biases)
        self.sketches = Sketches(self.sketches.values, *terms)

    def _write_slots(self, slots: Ints, vectors: Matrix) -> None:
        _quantize_into_slots(
            get_float16_bits(vectors), slots.astype(np.int64), self.offset, self.values, self.scales, self.biases,
            self._sketch_signs, self.sketches,
        )  # fmt: skip

    def _update_offset(self, new_vectors: Float16Vectors) -> None:
        """Detect the outlier dimensions. `offset` becomes a new array only if their set has changed."""
        slots = np.flatnonzero((self.scales > 0) & (self.row_of_slot != NONE))
        stored = self.reconstruct(slots)
        sample = np.concatenate([stored, new_vectors[:: len(new_vectors) // (2 * _OUTLIER_SAMPLE_SIZE) + 1]])
        mean = sample.mean(axis=0)
        median_magnitude = np.median(np.abs(sample))
        is_outlier = (np.abs(mean) > _OUTLIER_RATIO * median_magnitude) & (median_magnitude > 0)
        self._write_count_at_detection = self._write_count
        if (is_outlier != (self.offset != 0)).any():
            self.offset = np.where(is_outlier, mean, np.float32(0))
            self.has_offset = bool(is_outlier.any())
            self._write_slots(slots, stored)


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _quantize_into_slots(
    bits: NDArray[np.uint16],
    slots: Ints,
    offset: Floats,
    values: NDArray[np.int8],
    scales: Floats,
    biases: Floats,
    sketch_signs: Floats,
    sketches: Sketches,
) -> None:
    has_offset = offset.any()
    vector = np.empty(len(offset), np.float32)
    sketch = np.empty(SKETCH_DIMENSION, np.float32)
    for index, slot in enumerate(slots):
        decode_float16(bits[index], vector)
        norm = np.float32(1)
        if has_offset:
            for axis in range(len(vector)):
                vector[axis] -= offset[axis]
            norm = _compute_norm(vector)
        scales[slot], biases[slot] = _quantize_with_norm(vector, norm, values[slot])
        if len(sketch_signs):
            compute_sketch(vector, sketch_signs, sketch)
            terms = _quantize_with_norm(sketch, _compute_norm(sketch), sketches.values[slot])
            sketches.scales[slot], sketches.biases[slot] = terms


@njit(cache=True, nogil=True, inline="always")
def _compute_norm(vector: Floats) -> np.float32:
    squared_norm = np.float32(0)
    for axis in range(len(vector)):
        squared_norm += vector[axis] * vector[axis]
    return np.sqrt(squared_norm)


@njit(cache=True, nogil=True, inline="always")
def _quantize_with_norm(vector: Floats, norm: np.float32, values: NDArray[np.int8]) -> tuple[float, float]:
    """Write `values`, and return the scale and bias. The scale preserves `norm`, so duplicates have a cosine of 1."""
    _, sum_of_squares = quantize_vector(vector, values)
    return float(norm * max(float(sum_of_squares), 1.0) ** -0.5), float((1 - norm * norm) / 2)
