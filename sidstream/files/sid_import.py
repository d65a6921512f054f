"""Validation of externally built SIDs, and their alignment with the rows of an embedding file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Ints
from sidstream.core.cluster.labels import encode_labels
from sidstream.errors import InvalidInput
from sidstream.files.read.attributes import AttributeRows
from sidstream.files.read.ids import make_positional_ids
from sidstream.files.sid_table import SidTable
from sidstream.serde.attributes import decode_attributes, encode_attributes, validate_attributes
from sidstream.serde.ids import check_unique_ids
from sidstream.serde.row_errors import format_examples, quote_value
from sidstream.serde.sid import format_sid

_MAX_REPORTED_COLLISIONS = 20


class SidReassignment(NamedTuple):
    item_id: str
    old_sid: tuple[int, ...]
    new_sid: tuple[int, ...]


class ImportedSids(NamedTuple):
    # [items, levels], in the order of the embeddings' ids.
    sids: Codes
    reassignments: list[SidReassignment]
    deleted: SidTable | None


def import_sids(
    table: SidTable, item_ids: Sequence[str], codebook_sizes: Sequence[int], *, resolve_collisions: bool = False
) -> ImportedSids:
    """Return the SIDs that `table` has for `item_ids`, in that order.

    With `resolve_collisions`, the first item in `table` keeps a shared SID, and the others take the next free
    last code under the same prefix.

    Raises:
        InvalidInput: if `table` and `item_ids` have different items, a code is out of range, or SIDs collide.
    """
    check_deleted_listed(table)
    check_code_range(table, codebook_sizes)
    table = _restore_deleted_items(assign_positional_ids(table, item_ids), item_ids)
    rows = _match_rows(item_ids, table)
    if not resolve_collisions:
        check_no_collisions(
            table, "; --resolve-collisions assigns a new last code to all but the first item of each SID"
        )
    sids = table.sids.copy()
    reassignments = list(_resolve_collisions(table.item_ids, sids, codebook_sizes[-1])) if resolve_collisions else []
    return ImportedSids(sids[rows], reassignments, table.deleted)


def import_attributes(
    table: SidTable, item_ids: Sequence[str], overrides: AttributeRows | None
) -> AttributeRows | None:
    """Return the attributes that `table` has for `item_ids`. Those that `overrides` names take precedence."""
    if table.attributes is None:
        return overrides
    schema = table.attribute_schema
    rows = (row for batch in table.attributes.to_batches(10_000) for row in batch.to_pylist())
    text_by_id = {
        item_id: encode_attributes(validate_attributes(schema, row))
        for item_id, row in zip(table.item_ids, rows, strict=True)
    }
    texts = [text_by_id.get(item_id, "") for item_id in item_ids]
    if overrides is None:
        return AttributeRows(list(schema), texts)
    pairs = zip(map(decode_attributes, texts), map(decode_attributes, overrides.texts), strict=True)
    return AttributeRows(
        list(dict.fromkeys([*schema, *overrides.names])), [encode_attributes(old | new) for old, new in pairs]
    )


def assign_positional_ids(table: SidTable, item_ids: Sequence[str]) -> SidTable:
    """If `table` has no ids of its own, label its rows with `item_ids`."""
    if table.is_positional and len(item_ids) != len(table.item_ids):
        raise InvalidInput(f"there are {len(table.item_ids):,} SIDs with no ids, but {len(item_ids):,} embeddings")
    return replace(table, item_ids=list(item_ids), is_positional=False) if table.is_positional else table


def check_deleted_listed(table: SidTable) -> None:
    if table.is_partial:
        raise InvalidInput(
            "these SIDs are from `export --where` or `--follow`, which omit some issued SIDs; "
            "pass an export of the whole version, so that those SIDs are never reissued"
        )
    if table.deleted_count and table.deleted is None:
        raise InvalidInput(
            f"these SIDs are from an export in which deleted items own {table.deleted_count:,} more; "
            "pass the whole export directory, so that those SIDs are never reissued"
        )


def _restore_deleted_items(table: SidTable, item_ids: Sequence[str]) -> SidTable:
    """Move the items of `table.deleted` that are in `item_ids` back into `table`, with their latest SIDs."""
    if (deleted := table.deleted) is None:
        return table
    restored_ids = set(item_ids).difference(table.item_ids)
    restored_rows = list(
        {item_id: row for row, item_id in enumerate(deleted.item_ids) if item_id in restored_ids}.values()
    )
    remaining_rows = np.delete(np.arange(len(deleted.item_ids)), restored_rows)
    return replace(
        table,
        item_ids=table.item_ids + [deleted.item_ids[row] for row in restored_rows],
        sids=np.concatenate([table.sids, deleted.sids[restored_rows]]),
        deleted=SidTable([deleted.item_ids[row] for row in remaining_rows.tolist()], deleted.sids[remaining_rows]),
    )


def check_code_range(table: SidTable, codebook_sizes: Sequence[int]) -> None:
    sizes = list(codebook_sizes)
    if table.codebook_sizes is not None and list(table.codebook_sizes) != sizes:
        raise InvalidInput(
            f"the SIDs were made for codebook sizes {list(table.codebook_sizes)}, but index.codebook_sizes is {sizes}"
        )
    if not table.item_ids:
        return
    if table.sids.shape[1] != len(sizes):
        raise InvalidInput(
            f"the SIDs have {table.sids.shape[1]} codes, but index.codebook_sizes has {len(sizes)}: {sizes}"
        )
    invalid_rows = np.flatnonzero(((table.sids < 0) | (table.sids >= sizes)).any(axis=1))
    if len(invalid_rows):
        examples = ", ".join(
            f"{quote_value(table.item_ids[row])} has {table.sids[row].tolist()}" for row in invalid_rows[:5]
        )
        raise InvalidInput(f"SIDs out of range for codebook sizes {sizes}, {len(invalid_rows):,} in all: {examples}")


def _match_rows(item_ids: Sequence[str], table: SidTable) -> Ints:
    check_unique_ids(item_ids)
    check_unique_ids(table.item_ids)
    row_by_id = {item_id: row for row, item_id in enumerate(table.item_ids)}
    rows = np.array([row_by_id.pop(item_id, -1) for item_id in item_ids], np.int64)
    missing_ids = [item_ids[index] for index in np.flatnonzero(rows < 0).tolist()]
    if not missing_ids and not row_by_id:
        return rows
    problems = [f"{len(missing_ids):,} with no SID ({format_examples(missing_ids)})"] * bool(missing_ids)
    problems += [f"{len(row_by_id):,} with no embedding ({format_examples(row_by_id)})"] * bool(row_by_id)
    if set(make_positional_ids(len(item_ids))) in (set(item_ids), set(table.item_ids)):
        problems.append("one file uses 0-based row indexes as ids (--ids provides the embeddings' ids)")
    raise InvalidInput(f"the SIDs and the embeddings are of different items: {'; '.join(problems)}")


def _find_collisions(sids: Codes) -> list[list[int]]:
    """Return the row indexes of each SID that occurs more than once."""
    labels = encode_labels(sids)
    groups = defaultdict(list)
    for row in np.flatnonzero(np.bincount(labels)[labels] > 1).tolist():
        groups[labels[row]].append(row)
    return list(groups.values())


def check_no_collisions(table: SidTable, hint: str = "") -> None:
    if groups := _find_collisions(table.sids):
        examples = "; ".join(
            f"{format_sid(table.sids[rows[0]])}: {format_examples(table.item_ids[row] for row in rows)}"
            for rows in groups[:_MAX_REPORTED_COLLISIONS]
        )
        suffix = (
            f"; and {len(groups) - _MAX_REPORTED_COLLISIONS:,} more" if len(groups) > _MAX_REPORTED_COLLISIONS else ""
        )
        shared_sids = f"{len(groups):,} SIDs" if len(groups) > 1 else "one SID"
        raise InvalidInput(
            f"SIDs collide: {sum(map(len, groups)):,} items share {shared_sids} ({examples}{suffix}){hint}"
        )


def _resolve_collisions(item_ids: Sequence[str], sids: Codes, last_codebook_size: int) -> Iterator[SidReassignment]:
    """Reassign the last code of colliding `sids` in place, and yield each change."""
    used_sids = set(map(tuple, sids.tolist()))
    for first_row, *other_rows in _find_collisions(sids):
        *prefix, last_code = old_sid = tuple(sids[first_row].tolist())
        free_sids = (
            sid
            for step in range(last_codebook_size)
            if (sid := (*prefix, (last_code + step) % last_codebook_size)) not in used_sids
        )
        for row in other_rows:
            if (new_sid := next(free_sids, None)) is None:
                raise InvalidInput(
                    f"too many items share the prefix {format_sid(prefix)}: the last level has only "
                    f"{last_codebook_size:,} codes; increase its size in index.codebook_sizes"
                )
            used_sids.add(new_sid)
            sids[row] = new_sid
            yield SidReassignment(item_ids[row], old_sid, new_sid)
