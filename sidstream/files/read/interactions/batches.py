"""Batches of interactions, from a table or from sequences."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.errors import InvalidInput
from sidstream.files.read.delimited import DelimitedTable
from sidstream.files.read.ids import check_inferred_ids
from sidstream.files.read.interactions.columns import InteractionColumns
from sidstream.files.read.interactions.histories import HistoryRow, merge_histories, split_history
from sidstream.files.read.interactions.sequences import Fingerprints, Times, compute_fingerprints
from sidstream.files.read.interactions.times import TimeParser
from sidstream.files.read.source import open_text
from sidstream.files.read.table import BATCH_BYTES, Table, convert_to_id_array
from sidstream.serde.row_errors import quote_value, raise_row_errors
from sidstream.settings import InteractionsSettings

# What logs and database exports commonly write for a missing user.
_PLACEHOLDERS = r"na n/a #n/a <na> null (null) none nan nil \n - -1 ? undefined unknown anonymous anon guest"
_PLACEHOLDER_USERS = pa.array(
    ["NaN", "-1.0", "(not set)", *f"{_PLACEHOLDERS} {_PLACEHOLDERS.upper()} {_PLACEHOLDERS.title()}".split()]
)
_SPREADSHEET_ROUNDING = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


class InteractionBatch(NamedTuple):
    """Parallel arrays [rows]. A user of 0 is anonymous, and a time of NaN is missing."""

    users: Fingerprints
    items: pa.Array
    times: Times


class _TableBatch(NamedTuple):
    users: Fingerprints
    # One array [rows] for each time column.
    time_keys: list[Times]
    records: pa.RecordBatch


def read_table_batches(
    table: Table, columns: InteractionColumns, options: InteractionsSettings
) -> Iterator[InteractionBatch]:
    """Yield the interactions in `columns` of `table`."""
    for name in (columns.user, *columns.times):
        if any(_SPREADSHEET_ROUNDING.fullmatch(cell) for cell in table.sample[name] if isinstance(cell, str)):
            raise InvalidInput(f"a spreadsheet has rounded {quote_value(name)}, as in 1.23E+12; export it as text")
    batches = _parse_batches(table, columns, options)
    if len(columns.times) > 1:
        batches = _rank_time_keys(list(batches))
    if columns.history:
        yield _merge_history_batches(batches, columns.history, columns.item)
        return
    assert columns.item
    check_inferred_ids([cell for cell in table.sample[columns.item] if isinstance(cell, str) and "." in cell])
    for users, (times,), records in batches:
        yield InteractionBatch(users, convert_to_id_array(records[columns.item]), times)


def _parse_batches(table: Table, columns: InteractionColumns, options: InteractionsSettings) -> Iterator[_TableBatch]:
    parsers = {name: TimeParser(options.time_format if name == columns.times[0] else None) for name in columns.times}
    names = [name for name in (columns.user, columns.item, columns.history, *columns.times) if name]
    offset = 0
    for records in table.iter_batches(names, columns.item):
        users = convert_to_id_array(records[columns.user])
        if isinstance(table, DelimitedTable):
            users = pc.utf8_trim_whitespace(users)
        time_keys = []
        for name, parser in parsers.items():
            keys, errors = parser.parse_column(records[name])
            if not options.skip_missing_times:
                missing_rows = np.flatnonzero(np.isnan(keys)).tolist()
                errors = dict.fromkeys(missing_rows, "has no time (--skip-missing-times skips it)") | errors
            raise_row_errors({offset + row: error for row, error in errors.items()}, (), table.locate_rows)
            time_keys.append(keys)
        yield _TableBatch(_hash_users(users, options), time_keys or [np.zeros(len(records))], records)
        offset += len(records)


def _hash_users(users: pa.Array, options: InteractionsSettings) -> Fingerprints:
    """Return 0 for an anonymous user. A placeholder is rejected unless `options.anonymous_users` is set."""
    if options.anonymous_users is not None:
        is_anonymous = pc.is_in(users, pa.array(options.anonymous_users, pa.string()))
        return compute_fingerprints(pc.if_else(is_anonymous, None, users))
    placeholders = users.filter(pc.is_in(users, _PLACEHOLDER_USERS)).unique().to_pylist()
    if placeholders:
        values = quote_value(",".join(placeholders))
        raise InvalidInput(
            f"the user id {values} may stand for many anonymous users; pass --anonymous-users {values} to skip "
            "such rows, --user-column to group by a column such as the session, or --anonymous-users '' "
            "if it is one user"
        )
    return compute_fingerprints(users)


def _rank_time_keys(batches: Sequence[_TableBatch]) -> Iterator[_TableBatch]:
    """Replace each row's time keys with one key: the row's rank in their lexicographic order."""
    if not batches:
        return
    keys = np.concatenate([batch.time_keys for batch in batches], axis=1)
    ranks = np.empty(keys.shape[1])
    ranks[np.lexsort(keys[::-1])] = np.arange(len(ranks))
    ranks[np.isnan(keys).any(axis=0)] = np.nan
    ends = np.cumsum([len(batch.users) for batch in batches])
    for batch, batch_ranks in zip(batches, np.split(ranks, ends[:-1]), strict=True):
        yield batch._replace(time_keys=[batch_ranks])


def _merge_history_batches(
    batches: Iterator[_TableBatch], history_column: str, item_column: str | None
) -> InteractionBatch:
    rows_by_user = defaultdict[int, list[tuple[float, HistoryRow]]](list)
    # User, time and item ids of the rows that `match_items` skips, and then of the merged sequences.
    sequences: list[tuple[int, float, list[str]]] = []
    for users, (times,), records in batches:
        histories = map(split_history, records[history_column].to_pylist())
        items = convert_to_id_array(records[item_column]).to_pylist() if item_column else [None] * len(records)
        for user, time, history, item in zip(users.tolist(), times.tolist(), histories, items, strict=True):
            row = (history, [item] if item else [])
            if user and not np.isnan(time):
                rows_by_user[user].append((time, row))
            else:
                sequences.append((user, time, row[1] or history))
    for user, rows in rows_by_user.items():
        rows.sort(key=lambda timed_row: timed_row[0])
        sequences.append((user, 0, merge_histories([row for _, row in rows])))
    lengths = [len(items) for _, _, items in sequences]
    return InteractionBatch(
        np.array([user for user, _, _ in sequences], np.uint64).repeat(lengths),
        pa.array([item for _, _, items in sequences for item in items], pa.string()),
        np.array([time for _, time, _ in sequences], np.float64).repeat(lengths),
    )


def flatten_sequences(sequences: pa.Array, users: Fingerprints | None = None) -> InteractionBatch:
    """`sequences` [users] has lists of item ids. Without `users`, each list is of a different user."""
    indices = pc.list_parent_indices(sequences).to_numpy()
    row_users = indices.astype(np.uint64) + np.uint64(1) if users is None else users[indices]
    return InteractionBatch(row_users, convert_to_id_array(sequences.flatten()), np.zeros(len(indices)))


def read_line_batches(path: Path, options: InteractionsSettings) -> Iterator[InteractionBatch]:
    """Read the formats `sequences` and `user-sequences`: lines of any length, split at whitespace."""
    line_count = 0
    with open_text(path) as file:
        while lines := file.readlines(BATCH_BYTES):
            texts = pa.array(list(filter(None, map(str.strip, lines))), pa.large_string())
            sequences = pc.utf8_split_whitespace(texts)
            if options.interactions_format == "user-sequences":
                users = _hash_users(convert_to_id_array(pc.list_element(sequences, 0)), options)
                sequences = pc.list_slice(sequences, 1)
            else:
                users = np.arange(line_count + 1, line_count + 1 + len(texts), dtype=np.uint64)
            yield flatten_sequences(sequences, users)
            line_count += len(texts)


def read_json_sequences(path: Path, options: InteractionsSettings) -> InteractionBatch:
    """Read an object of lists (`user-sequences`) or a list of lists (`sequences`)."""
    has_users = options.interactions_format == "user-sequences"
    try:
        with open_text(path) as file:
            # Pairs, because a dict would drop a repeated key.
            document = json.load(file, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)
        if isinstance(document, tuple if has_users else list):
            sequences = [items for _, items in document] if has_users else document
            if all(isinstance(items, list) for items in sequences):
                users = pa.array([user for user, _ in document] if has_users else [], pa.string())
                return flatten_sequences(
                    pa.array(sequences, pa.list_(pa.string())),
                    _hash_users(users, options) if has_users else None,
                )
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidInput(f"not one JSON document: {error}") from None
    raise InvalidInput(
        "expected a JSON object of lists of item ids (--interactions-format user-sequences) "
        "or a list of such lists (--interactions-format sequences)"
    )
