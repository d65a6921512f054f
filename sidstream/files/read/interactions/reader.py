"""Users' interactions with items: a table of user, item and time, or a sequence for each user."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from sidstream.core.arrays import Ints
from sidstream.core.collaborative.interactions import Interactions
from sidstream.errors import InvalidInput
from sidstream.files.read.delimited import DelimitedTable, read_sample_lines
from sidstream.files.read.dialect import detect_headerless_dialect, sniff_dialect
from sidstream.files.read.ids import make_positional_ids
from sidstream.files.read.interactions.batches import (
    InteractionBatch,
    read_json_sequences,
    read_line_batches,
    read_table_batches,
)
from sidstream.files.read.interactions.columns import FORMAT_HINT, select_columns
from sidstream.files.read.interactions.sequences import ItemIndex, SequenceBuilder
from sidstream.files.read.source import detect_format, wrap_read_errors
from sidstream.files.read.table import LogCallback, Table
from sidstream.files.read.table_factory import open_table
from sidstream.serde.row_errors import format_examples
from sidstream.settings import InteractionsSettings

# Interactions are rejected if they cover a smaller fraction of the items.
_MIN_COVERAGE = 0.01
# They are also rejected if a smaller fraction of them match, unless they cover half the items.
_MIN_MATCHED = 0.05
# A user id with this fraction of all interactions, and this multiple of the median count, may be shared.
_SHARED_USER_FRACTION = 0.1
_SHARED_USER_RATIO = 20


@dataclass(frozen=True)
class MatchedInteractions:
    """The interactions with the catalog's items, as row indices, and counts of the skipped ones."""

    interactions: Interactions
    unknown_count: int
    anonymous_count: int
    missing_time_count: int
    covered_item_count: int

    def get_counts(self) -> dict[str, int]:
        return {
            "matched": len(self.interactions.items),
            "users": len(self.interactions.lengths),
            "items": self.covered_item_count,
            "unknown": self.unknown_count,
            "without_user": self.anonymous_count,
            "without_time": self.missing_time_count,
        }

    def format_summary(self) -> str:
        return (
            "{matched:,} interactions of {users:,} users with {items:,} items; left out {unknown:,} with "
            "unknown items, {without_user:,} with no user and {without_time:,} with no time"
        ).format(**self.get_counts())


def read_interactions(
    path: Path, item_ids: Sequence[str], options: InteractionsSettings, log_callback: LogCallback | None = None
) -> MatchedInteractions:
    """Read a file or Parquet directory of interactions.

    Args:
        ids: the catalog's item ids, in row order.
        options: the format and the columns.
        log_callback: receives one line with the selected columns, and one with the counts.

    Raises:
        InvalidInput: if the file is malformed or ambiguous, or matches too few of `ids`.
    """
    log = log_callback or (lambda _: None)
    with wrap_read_errors(path):
        file_format = detect_format(path)
        batches: Iterable[InteractionBatch]
        if options.interactions_format not in ("sequences", "user-sequences"):
            table = _open_table(path, options.interactions_format)
            columns = select_columns(table.sample, item_ids, options)
            log(f"{path}: {columns.format_summary()}")
            batches = read_table_batches(table, columns, options)
        elif options.user_column or options.item_column or options.time_column or options.history_column:
            raise InvalidInput(f"--interactions-format {options.interactions_format} has no columns to select")
        elif file_format == "json":
            batches = [read_json_sequences(path, options)]
        elif file_format == "text":
            batches = read_line_batches(path, options)
        else:
            raise InvalidInput(f"--interactions-format is for text or JSON; for {file_format}, see --history-column")
        matched = match_items(batches, item_ids)
        if options.interactions_format != "sequences":
            check_no_shared_user(matched.interactions.lengths, options)
    log(f"{path}: {matched.format_summary()}")
    return matched


def _open_table(path: Path, column_names: str | None) -> Table:
    if detect_format(path) != "text":
        if column_names:
            raise InvalidInput("column names in --interactions-format are for text with no header")
        return open_table(path)
    if column_names:
        return DelimitedTable(path, detect_headerless_dialect(read_sample_lines(path), column_names.split(",")))
    try:
        dialect = sniff_dialect(read_sample_lines(path))
    except InvalidInput as error:
        raise InvalidInput(f"{error}; {FORMAT_HINT}") from None
    if not dialect.header:
        raise InvalidInput(FORMAT_HINT)
    return DelimitedTable(path, dialect)


def match_items(batches: Iterable[InteractionBatch], item_ids: Sequence[str]) -> MatchedInteractions:
    """Look up each interaction's item in `ids`, and sort each user's interactions by time."""
    is_positional = bool(item_ids) and item_ids[0] == "0" and list(item_ids) == make_positional_ids(len(item_ids))
    # The index after the last row is looked up too, to detect 1-based item ids.
    index = ItemIndex(pa.array([*item_ids, str(len(item_ids))] if is_positional else item_ids, pa.large_string()))
    builder = SequenceBuilder()
    unknown_ids = dict[str, None]()
    is_covered = np.zeros(len(item_ids) + 2, np.bool_)
    unknown_count = anonymous_count = missing_time_count = 0
    for batch in batches:
        rows = index.find_rows(batch.items)
        is_covered[rows] = True
        is_known = (rows >= 0) & (rows < len(item_ids))
        has_user = batch.users != 0
        has_time = ~np.isnan(batch.times)
        unknown_count += int(np.count_nonzero(~is_known))
        anonymous_count += int(np.count_nonzero(is_known & ~has_user))
        missing_time_count += int(np.count_nonzero(is_known & has_user & ~has_time))
        if len(unknown_ids) < 3:
            unknown_ids |= dict.fromkeys(batch.items.take(np.flatnonzero(~is_known)[:20]).to_pylist())
        builder.add_batch(batch.users, rows, batch.times, is_known & has_user & has_time)
    if is_covered[len(item_ids)] and not is_covered[0]:
        raise InvalidInput(
            "its items are numbered from 1, but the catalog's ids are row numbers from 0; "
            "provide the item ids, as with --ids"
        )
    counts = (unknown_count, anonymous_count, missing_time_count, int(is_covered[: len(item_ids)].sum()))
    result = MatchedInteractions(builder.build_interactions(), *counts)
    _check_coverage(result, item_ids, iter(unknown_ids))
    return result


def _check_coverage(result: MatchedInteractions, item_ids: Sequence[str], unknown_ids: Iterator[str]) -> None:
    matched_count = len(result.interactions.items)
    coverage = result.covered_item_count / max(len(item_ids), 1)
    if coverage < _MIN_COVERAGE or (
        matched_count < _MIN_MATCHED * (matched_count + result.unknown_count) and coverage < 0.5
    ):
        total_count = matched_count + result.unknown_count + result.anonymous_count + result.missing_time_count
        examples = (
            f"; the others are like {format_examples(unknown_ids, 3)}, and the catalog's like "
            f"{format_examples(item_ids, 3)}; check --item-column and --interactions-format"
        )
        raise InvalidInput(
            f"too few interactions match: {matched_count:,} of {total_count:,}, with {result.covered_item_count:,} "
            f"of the {len(item_ids):,} items{examples if result.unknown_count else ''}"
        )
    if result.interactions.lengths.max(initial=0) < 2:
        raise InvalidInput("no user has two interactions with these items, so no two items occur together")


def check_no_shared_user(lengths: Ints, options: InteractionsSettings) -> None:
    """Reject a log in which one user id, such as 0, seems to stand for all anonymous users.

    `lengths` [users] holds each user's interaction count.
    """
    fraction = lengths.max() / lengths.sum()
    is_dominant = fraction >= _SHARED_USER_FRACTION and lengths.max() >= _SHARED_USER_RATIO * np.median(lengths)
    if is_dominant and options.anonymous_users is None:
        raise InvalidInput(
            f"the most frequent user id has {fraction:.0%} of the interactions, so it may stand for many "
            "anonymous users; pass it as --anonymous-users to skip its rows, "
            "or --anonymous-users '' if it is one user"
        )
