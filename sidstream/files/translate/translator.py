"""Translation of SIDs that are arrays of codes. Each distinct SID is looked up once."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Codes, Ints, Matrix
from sidstream.errors import InvalidInput
from sidstream.serde.row_errors import format_examples
from sidstream.serde.sid import Sid, StandIn, format_sid

ZERO_PADDING_MESSAGE = (
    "the SID of all zeros repeats, so it may be padding; pass --padding 0 if it is, or --padding -1 if it is an item"
)


class SidTranslator:
    """Maps SIDs of one version to those of another, and records the fallback and missing SIDs.

    Args:
        lookup_sids: returns the counterpart of each SID, or None where it has none.
        codebook_sizes: the number of codes at each level.
        placeholder: the text for an SID that has no counterpart. If None, such an SID is an error.
        padding: a code that pads histories. Negative codes always do.
    """

    def __init__(
        self,
        lookup_sids: Callable[[list[Sid]], list[Sid | None]],
        codebook_sizes: Sequence[int],
        placeholder: str | None = None,
        padding: int | None = None,
    ) -> None:
        self.lookup_sids = lookup_sids
        self.codebook_sizes = np.array(codebook_sizes)
        self.level_count = len(codebook_sizes)
        self.placeholder = placeholder
        self.padding = padding
        self.fallback_sids: dict[Sid, Sid] = {}
        self.missing_sids: list[Sid] = []
        # The SIDs looked up so far, and row for row their counterparts; -1 where there is none.
        self._source_keys = _pack_sids(np.empty((0, self.level_count)))
        self._target_sids = np.empty((0, self.level_count), np.int32)

    @property
    def distinct_count(self) -> int:
        return len(self._target_sids)

    def translate_sids(self, sids: Matrix) -> Codes:
        """Return the counterparts of `sids`, [SIDs, levels], with a row of -1 where there is none.

        An SID whose codes all equal `padding` is returned unchanged.

        Raises:
            InvalidInput: if a code exceeds its codebook, or an SID has no counterpart and no placeholder.
        """
        if self.padding is not None and (is_padding := (sids == self.padding).all(axis=1)).any():
            result = sids.astype(np.int32)
            result[~is_padding] = self.translate_sids(sids[~is_padding])
            return result
        if sids.max(initial=0) >= self.codebook_sizes.min():
            for sid in sids[(sids >= self.codebook_sizes).any(axis=1)][:1].tolist():
                raise InvalidInput(
                    f"{sid} does not fit the index's codebook sizes {self.codebook_sizes.tolist()}; "
                    "if it is padding, pass its code as --padding"
                )
        keys = _pack_sids(sids)
        indexes = pc.index_in(keys, self._source_keys)
        if indexes.null_count:
            self._cache_counterparts(pc.unique(keys.filter(indexes.is_null())))
            indexes = pc.index_in(keys, self._source_keys)
        return self._target_sids.take(indexes.to_numpy(), axis=0)

    def translate_code_lists(self, lists: pa.Array) -> tuple[pa.Array, bool]:
        """Translate lists of integers, each one SID or several end to end. Padding and nulls are kept.

        An SID with no counterpart becomes a null list or, within a longer list, null codes.

        Returns:
            Lists of the same type and lengths, and whether they held any SID.
        """
        lengths = get_list_lengths(lists)
        values = lists.flatten()
        codes = values.cast(pa.int64()).fill_null(-1).to_numpy() if values.null_count else values.to_numpy()
        is_code = codes >= 0
        if self.padding is not None and self.padding >= self.codebook_sizes.max():
            is_code &= codes != self.padding
        if not is_code.any():
            return lists, False
        self._check_whole_sids(lists, lengths, is_code)

        is_padded = not is_code.all()
        sids = (codes[is_code] if is_padded else codes).reshape(-1, self.level_count)
        if self.padding is None:
            candidates = np.flatnonzero(sids[:, 0] == 0)
            if (np.diff(candidates[~sids[candidates].any(axis=1)]) == 1).any():
                raise InvalidInput(ZERO_PADDING_MESSAGE)
        result = self.translate_sids(sids).ravel()
        if is_padded:
            padded_result = codes.astype(np.int64)
            padded_result[is_code] = result
            result = padded_result

        if not values.null_count and not self.missing_sids:
            return replace_list_values(lists, pa.array(result)), True
        is_missing = is_code & (result < 0)
        is_null_list = np.array(lists.is_null())
        is_single_sid = lengths == self.level_count
        is_null_list[is_single_sid] |= is_missing[lengths.cumsum()[is_single_sid] - 1]
        new_values = pa.array(result, mask=is_missing | np.asarray(values.is_null()))
        return replace_list_values(lists, new_values, pa.array(is_null_list)), True

    def _check_whole_sids(self, lists: pa.Array, lengths: Ints, is_code: Matrix) -> None:
        """Raise InvalidInput unless each run of codes, between padding and list ends, is a number of SIDs."""
        boundaries = lengths.cumsum()
        if not is_code.all():
            boundaries = np.concatenate([boundaries, np.flatnonzero(~is_code)])
            codes_before = np.concatenate([[0], is_code.cumsum()])[boundaries]
        else:
            codes_before = boundaries
        if len(misaligned := boundaries[codes_before % self.level_count != 0]):
            example = lists[int(lengths.cumsum().searchsorted(misaligned.min()))].as_py()
            raise InvalidInput(f"the list {format_examples([example])} is not made of SIDs of {self.level_count} codes")

    def _cache_counterparts(self, keys: pa.Array) -> None:
        codes = np.frombuffer(keys.buffers()[1], np.uint16, len(keys) * keys.type.byte_width // 2)
        sids = list(zip(*codes.reshape(len(keys), -1)[:, : self.level_count].T.tolist(), strict=True))
        counterparts = self.lookup_sids(sids)
        for sid, counterpart in zip(sids, counterparts, strict=True):
            if counterpart is None:
                self.missing_sids.append(sid)
            elif type(counterpart) is StandIn:
                self.fallback_sids[sid] = counterpart
        if self.placeholder is None and self.missing_sids:
            examples = format_examples(map(format_sid, sorted(self.missing_sids)), 3)
            raise InvalidInput(
                f"some SIDs have no counterpart ({examples}). If --from is right, their items were deleted before "
                "the new version was built: --stand-ins writes a similar item's SID where there is one, "
                "and --missing TEXT a placeholder"
            )
        missing_sid = (-1,) * self.level_count
        target_sids = np.array([counterpart or missing_sid for counterpart in counterparts], np.int32)
        self._source_keys = pa.concat_arrays([self._source_keys, keys])
        self._target_sids = np.concatenate([self._target_sids, target_sids])


def _pack_sids(sids: Matrix) -> pa.Array:
    """Return one key for each SID. Up to four codes fit an integer, which Arrow looks up fastest."""
    codes = np.zeros((len(sids), max(4, sids.shape[1])), np.uint16)
    codes[:, : sids.shape[1]] = sids
    key_type = pa.uint64() if codes.shape[1] == 4 else pa.binary(2 * codes.shape[1])
    return pa.Array.from_buffers(key_type, len(codes), [None, pa.py_buffer(codes)])


def get_list_lengths(lists: pa.Array) -> Ints:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def replace_list_values(lists: pa.Array, values: pa.Array, is_null: pa.Array | None = None) -> pa.Array:
    """Return lists of the same type and lengths that hold `values`. `is_null` replaces their null mask."""
    is_null = lists.is_null() if is_null is None else is_null
    offsets = np.concatenate([[0], get_list_lengths(lists).cumsum(dtype=np.int64)])
    result = pa.LargeListArray.from_arrays(offsets, values)
    if is_null.true_count:
        result = result.take(pa.array(np.arange(len(lists)), mask=np.asarray(is_null)))
    return result.cast(lists.type)
