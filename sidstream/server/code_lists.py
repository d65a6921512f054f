"""JSON encoding of a mask of allowed codes, which has thousands of entries at each decoding step."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Mask
from sidstream.core.kernels.jit import njit

_OPEN, _CLOSE, _COMMA, _ZERO = b"[],0"


def encode_code_lists(mask: Mask) -> msgspec.Raw:
    """Encode `mask` [prefixes, codebook size], which has at least one row, as a JSON list of true indices by row."""
    return msgspec.Raw(_write_code_lists(mask).data)


@njit(cache=True)
def _write_code_lists(mask: Mask) -> NDArray[np.uint8]:
    # A code has at most five digits and a comma; a row has two brackets and a comma.
    text = np.empty(6 * np.count_nonzero(mask) + 3 * len(mask) + 2, np.uint8)
    # Filled from the end, because division yields the last digit first.
    offset = len(text) - 1
    text[offset] = _CLOSE
    for row in range(len(mask) - 1, -1, -1):
        offset -= 1
        text[offset] = _CLOSE
        for code in range(mask.shape[1] - 1, -1, -1):
            if not mask[row, code]:
                continue
            if text[offset] != _CLOSE:
                offset -= 1
                text[offset] = _COMMA
            remainder = code
            while True:
                offset -= 1
                text[offset] = _ZERO + remainder % 10
                remainder //= 10
                if not remainder:
                    break
        offset -= 2
        text[offset + 1] = _OPEN
        text[offset] = _COMMA if row else _OPEN
    return text[offset:]
