"""Optional titles or categories, by item id."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sidstream.errors import InvalidInput
from sidstream.files.read.columns import (
    CATEGORY_NAMES,
    TITLE_NAMES,
    find_column,
    find_id_candidates,
    find_item_id_names,
    is_row_index,
    match_names,
    normalize_name,
    select_candidate,
)
from sidstream.files.read.ids import is_plain_lines, make_positional_ids
from sidstream.files.read.source import iter_lines, wrap_read_errors
from sidstream.files.read.table import LogCallback, Table, read_rows
from sidstream.files.read.table_factory import open_table
from sidstream.serde.row_errors import format_examples, quote_value


def read_labels(
    path: Path,
    column: str | None = None,
    *,
    item_ids: Sequence[str],
    categories: bool = False,
    log_callback: LogCallback | None = None,
) -> dict[str, str]:
    """Return item id -> label, from a table or a file with one label per line. Lists are joined with ` > `.

    Args:
        item_ids: the catalog's ids in row order. A file without ids is matched to them by position.
        categories: if `column` is None, infer a category column instead of a title column.
    """
    with wrap_read_errors(path):
        if is_plain_lines(path) and column is None:
            label_ids = list[str]()
            labels = [line.strip() for line in iter_lines(path)]
            while len(labels) > len(item_ids) and not labels[-1]:
                labels.pop()
        else:
            table = open_table(path)
            column = _select_label_column(table, column, categories)
            label_ids, labels, id_column = _read_table(table, column, item_ids)
            if log_callback:
                origin = f"ids from {quote_value(id_column)}, " if id_column else ""
                log_callback(f"{path}: {origin}labels from {quote_value(column)}")
        if label_ids and item_ids:
            _check_ids_match(label_ids, item_ids)
        elif not label_ids and len(labels) != len(item_ids):
            raise InvalidInput(f"has no ids, and {len(labels):,} labels for {len(item_ids):,} items")
    return {item_id: label for item_id, label in zip(label_ids or item_ids, labels, strict=True) if label}


def _check_ids_match(label_ids: Sequence[str], item_ids: Sequence[str]) -> None:
    label_id_set = set(label_ids)
    if label_id_set.isdisjoint(item_ids):
        raise InvalidInput(
            f"its ids ({format_examples(label_ids, 3)}) match none of the items ({format_examples(item_ids, 3)})"
        )
    # 1-based ids would match nearly all 0-based row indexes, with every label off by one.
    positional_ids = set(make_positional_ids(len(item_ids)))
    if positional_ids == set(item_ids) and not (
        "0" in label_id_set and (label_id_set <= positional_ids or positional_ids <= label_id_set)
    ):
        raise InvalidInput(
            f"its ids ({format_examples(label_ids, 3)}) are not the items' row numbers from 0; "
            "if it lists the items in row order, pass it as --ids too"
        )


def _format_label(cell: Any) -> str:
    if isinstance(cell, str) and cell[:1] == "[":
        with suppress(msgspec.DecodeError, RecursionError):
            cell = msgspec.json.decode(cell, type=list[str])
    if isinstance(cell, list):
        return " > ".join(map(str, cell))
    return "" if cell is None else str(cell).strip()


def _select_label_column(table: Table, requested_name: str | None, categories: bool) -> str:
    names = [name for name in table.sample if not is_row_index(name)]
    if requested_name:
        return find_column(requested_name, names)
    other_names = [name for name in names if name not in find_id_candidates(names)]
    if not categories:
        return select_candidate(
            "titles", "name their column", names, *(match_names(name, other_names) for name in TITLE_NAMES), other_names
        )
    candidate_tiers = [match_names(name, other_names) for name in CATEGORY_NAMES]
    fallback_names = (
        [name for name in other_names if normalize_name(name) not in TITLE_NAMES] if len(other_names) == 1 else []
    )
    return select_candidate("categories", "choose with --category-column", names, *candidate_tiers, fallback_names)


def _read_table(table: Table, column: str, item_ids: Sequence[str]) -> tuple[list[str], list[str], str | None]:
    names = [name for name in table.sample if name != column]
    candidates = find_id_candidates(names)
    id_column = (
        select_candidate("ids", "rename the column of item ids to item_id", names, candidates) if candidates else None
    )
    labels: list[str] = []
    label_ids = read_rows(
        table, id_column, [column], lambda batch: labels.extend(map(_format_label, batch[column].to_pylist()))
    )
    if id_column and not find_item_id_names([id_column]) and not set(item_ids) <= set(label_ids):
        raise InvalidInput(f"{quote_value(id_column)} lacks some of the items; if it holds their ids, name it item_id")
    return label_ids, labels, id_column
