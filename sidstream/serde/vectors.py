"""Validation of vectors, shared by the file readers, the Python API and the record decoder."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.limits import MAX_DIMENSION
from sidstream.serde.ids import find_id_errors
from sidstream.serde.row_errors import RowErrors, raise_row_errors

ZERO_ERROR = "is a zero vector"
INFINITE_ERROR = "has an infinite value"
NAN_ERROR = "has a NaN or missing value"


def check_shape(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if len(shape) != 2 or dtype.kind not in "biuf":
        raise InvalidInput(f"needs real numbers shaped [items, dimension], not {dtype} of shape {shape}")
    if not 1 <= shape[1] <= MAX_DIMENSION:
        raise InvalidInput(f"vectors have {shape[1]:,} dimensions; the limit is 1 to {MAX_DIMENSION:,}")


def find_vector_errors(vectors: Matrix) -> RowErrors:
    """Find the rows of `vectors` that are zero or not finite. Only rows that fail a fast test are checked exactly."""
    errors = {}
    chunk_rows = max(1, (1 << 19) // vectors.shape[1])
    vectors = np.asarray(vectors)
    with np.errstate(all="ignore"):
        for start in range(0, len(vectors), chunk_rows):
            rows = vectors[start : start + chunk_rows]
            if rows.dtype.kind != "f":
                is_valid = rows[:, 0] != 0
            elif rows.dtype == np.float16:
                # NumPy has no fast float16 arithmetic. Magnitudes from 0x7C00 up are infinity and NaN.
                max_bits = (rows.view(np.uint16) & 0x7FFF).max(axis=1)
                is_valid = (max_bits > 0) & (max_bits < 0x7C00)
            else:
                squared_norms = np.vecdot(rows, rows)
                is_valid = (squared_norms > 0) & (squared_norms < np.inf)
            suspect_rows = np.flatnonzero(~is_valid)
            values = rows[suspect_rows].astype(np.float64)
            for reason, is_invalid in (
                (ZERO_ERROR, ~values.any(axis=1)),
                (INFINITE_ERROR, np.isinf(values).any(axis=1)),
                (NAN_ERROR, np.isnan(values).any(axis=1)),
            ):
                errors.update(dict.fromkeys((start + suspect_rows[is_invalid]).tolist(), reason))
    return errors


def to_matrix(vectors: ArrayLike) -> Matrix:
    """Convert an array, tensor, data frame or column of vectors to [item_count, dimension], or raise InvalidInput."""
    try:
        matrix = np.asarray(vectors)
        if matrix.dtype == object:
            matrix = np.array(matrix.tolist())
    except ValueError:
        raise InvalidInput("the vectors differ in length") from None
    check_shape(matrix.shape, matrix.dtype)
    return matrix


def check_rows(matrix: Matrix, item_ids: list[str]) -> None:
    if len(item_ids) != len(matrix):
        raise InvalidInput(f"there are {len(item_ids):,} ids for {len(matrix):,} vectors")
    raise_row_errors(find_vector_errors(matrix) | find_id_errors(item_ids), item_ids)
