"""Interactions as a Python caller has them: a path, a data frame, or a list of item ids for each user."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from sidstream.errors import InvalidInput
from sidstream.files.read.arrow import build_sample, estimate_batch_rows, flatten_batch
from sidstream.files.read.interactions.batches import flatten_sequences, read_table_batches
from sidstream.files.read.interactions.columns import select_columns
from sidstream.files.read.interactions.reader import (
    MatchedInteractions,
    check_no_shared_user,
    match_items,
    read_interactions,
)
from sidstream.files.read.table import SAMPLE_ROWS, is_list
from sidstream.serde.row_errors import locate_by_row_index
from sidstream.settings import InteractionsSettings


class _MemoryTable:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.sample = build_sample(flatten_batch(next(iter(table.to_batches(SAMPLE_ROWS)), pa.record_batch([]))))

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        return map(flatten_batch, self._table.to_batches(estimate_batch_rows(self.sample, columns)))

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        return locate_by_row_index(rows)


def load_interactions(source: Any, item_ids: Sequence[str], **option_values: Any) -> MatchedInteractions | None:
    """Match the interactions in `source` with the catalog's `ids`. Return None if `source` is None.

    Args:
        source: a path, a data frame or dict of columns, or a list of item ids for each user.
        option_values: fields of `InteractionsSettings`.

    Raises:
        InvalidInput: if an option is invalid or does not apply to `source`, or as `read_interactions` does.
    """
    try:
        options = InteractionsSettings(**option_values)
    except ValidationError as error:
        raise InvalidInput("{loc[0]}: {msg}".format(**error.errors()[0])) from None
    if isinstance(source, str | os.PathLike):
        return read_interactions(Path(source), item_ids, options)
    is_table = isinstance(source, dict) or hasattr(source, "columns")
    if options.interactions_format:
        raise InvalidInput("interactions_format needs a path in interactions")
    if not is_table and options != InteractionsSettings():
        raise InvalidInput(f"{', '.join(option_values)} needs a path or a data frame in interactions")
    if source is None:
        return None
    try:
        if is_table:
            table = _MemoryTable(pa.table(source))
            columns = select_columns(table.sample, item_ids, options)
            matched = match_items(read_table_batches(table, columns, options), item_ids)
            check_no_shared_user(matched.interactions.lengths, options)
            return matched
        sequences = pa.array(list(source))
    except (pa.ArrowException, TypeError) as error:
        raise InvalidInput(f"the interactions cannot be read: {error}") from None
    if not is_list(sequences.type):
        raise InvalidInput("interactions must be a path, a data frame, or a list of item ids for each user")
    return match_items([flatten_sequences(sequences)], item_ids)
