"""Column inference from names and sample values. An ambiguous table is rejected."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.cells import is_number_cell, is_vector_cell, parse_first_vector
from sidstream.serde.row_errors import format_examples, quote_value
from sidstream.serde.sid import parse_sid

_ID_NAMES = {"id", "ids", "itemid", "itemids", "productid", "productids", "sku", "skus", "asin", "asins"}
# The output of a batch embedding API has the caller's `custom_id` beside its own `id`.
_ID_NAMES |= {"customid"}
_LIKELY_ID_NAMES = {"item", "items", "key", "keys", "uuid", "iid", "pid", "docid", "movieid", "parentasin"}
_DIMENSION_NAMES = {"", "d", "dim", "dimension", "e", "f", "v", "x", "pc"}
_SID_NAMES = {"sid", "sids", "semanticid", "semanticids", "codes", "tokens", "sidtokens"}
_LEVEL_NAMES = _SID_NAMES | {"", "c", "code", "l", "level", "token", "digit"}
# In order of priority.
TITLE_NAMES = ("title", "name", "productname", "itemname", "label", "category", "categories", "text")
CATEGORY_NAMES = ("category", "categories", "categoryname", "maincategory", "genre", "genres", "label")
_EXTRA_LEVEL = re.compile(r"(?i)dup|colli|disambig|suffix|unique|extra|tie|last")
_ID_SUFFIX = re.compile(r"[\W_](?i:ids?)\s*$|[a-z](Id|ID)s?\s*$")
_CODE = re.compile(r"\d{1,5}(\.0*)?")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*)", re.DOTALL)

# The names that pandas and Dask generate for an unnamed index.
is_row_index = re.compile(r"(?i)Unnamed: [\d.]+|__index_level_0__|__null_dask_index__|index|level_0").fullmatch
is_vector_name = re.compile(r"(?i)embed|vector|feature|(^|[\W_])(embs?|vecs?|values)($|[\W_])").search


def normalize_name(name: str) -> str:
    """Map `Item ID`, `item_id` and `itemId` to the same string."""
    return re.sub(r"[\W_]", "", name.casefold())


def check_unique_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise InvalidInput(f"two columns are named {quote_value(max(names, key=names.count))}")


def select_candidate(role: str, hint: str, names: Sequence[str], *candidate_tiers: Sequence[str]) -> str:
    """Return the only name in the first non-empty tier.

    Raises:
        InvalidInput: if that tier has several names, or all are empty. The message uses `role`, `hint` and `names`.
    """
    for candidates in filter(None, candidate_tiers):
        if len(candidates) > 1:
            raise InvalidInput(f"the {role} could be any of {format_examples(candidates, 10)}; {hint}")
        return candidates[0]
    raise InvalidInput(f"no {role} among {format_examples(names, 10)}; {hint}")


def match_names(requested_name: str, names: Sequence[str]) -> list[str]:
    """Return the exact matches of `requested_name` or, if there are none, the matches after normalization."""
    exact_matches = [name for name in names if name == requested_name]
    return exact_matches or [name for name in names if normalize_name(name) == normalize_name(requested_name)]


def find_column(name: str, names: Sequence[str], hint: str = "give its exact name") -> str:
    return select_candidate(f"column {quote_value(name)}", hint, names, match_names(name, names))


def find_item_id_names(names: Sequence[str]) -> list[str]:
    """Return the `names` that denote an item id."""
    exact_names = [name for name in names if normalize_name(name) in _ID_NAMES]
    return exact_names or [name for name in names if normalize_name(name) in _LIKELY_ID_NAMES]


def find_id_candidates(names: Sequence[str]) -> list[str]:
    """Return the `names` that denote an item id or, if there are none, any id, such as `brand_id`."""
    return find_item_id_names(names) or list(filter(_ID_SUFFIX.search, names))


def select_id_column(names: Sequence[str], hint: str) -> str | None:
    """Return the id column among the unused columns `names`, or None if `names` is empty."""
    if not names:
        return None
    data_names = [name for name in names if not is_row_index(name)]
    # `article_id` could be a foreign key, so it qualifies only as the sole remaining column.
    sole_candidate = find_id_candidates(data_names) if len(data_names) == 1 else []
    # Each pandas round trip prepends an index column, so the last one is the original.
    row_index_names = [] if data_names else names[-1:]
    tiers = (find_item_id_names(names), sole_candidate, row_index_names)
    return select_candidate("obvious id column", hint, names, *tiers)


def select_vector_columns(
    sample: dict[str, list[Any]], requested_name: str | None, is_optional: bool = False
) -> list[str]:
    """Return one column of whole vectors, or one column per dimension.

    `requested_name` is a name, a pattern such as `dim_*`, `*` for all numeric columns, or None to infer it.
    With `is_optional`, a table in which nothing resembles vectors gives no columns.
    """
    names = list(sample)
    numeric_names = {name for name, cells in sample.items() if any(map(is_number_cell, cells))}
    series = {
        label: members
        for label, members in _group_numbered_columns(names).items()
        if 2 * len(numeric_names.intersection(members)) >= len(members)
    }
    if requested_name == "*" and "*" not in series and (value_names := numeric_names - set(find_id_candidates(names))):
        return [name for name in names if name in value_names and not is_row_index(name)]
    if requested_name is None:
        list_columns = [name for name in names if name not in numeric_names and any(map(is_vector_cell, sample[name]))]
        first_vectors = {
            name: parse_first_vector(sample[name]) for name in list_columns if not find_id_candidates([name])
        }
        for label, members in series.items():
            first_vectors[label] = parse_first_vector([[cell for name in members for cell in sample[name][:1]]])
        if is_optional and not first_vectors and not any(map(is_vector_name, names)):
            return []
        hint = "choose with --embedding-column ('*' takes every column of numbers)"
        requested_name = select_candidate(
            "vectors", hint, names, _find_vector_candidates(first_vectors), list(filter(is_vector_name, names))
        )
    selected = find_column(requested_name, [*series, *names])
    if selected.endswith(".values") and any(sample.get(selected.removesuffix("values") + "indices", [])):
        raise InvalidInput(f"{quote_value(selected)} holds sparse vectors; make them dense (in Spark, vector_to_array)")
    return _check_consecutive(series.get(selected, [selected]))


def _find_vector_candidates(first_vectors: dict[str, Matrix]) -> list[str]:
    """Return the columns that could be the embedding, given the first vector of each."""
    first_vectors = {name: vector for name, vector in first_vectors.items() if not name.endswith(".indices")}
    vector_names = [
        name
        for name in first_vectors
        if is_vector_name(name) or ("*" in name and normalize_name(name) in _DIMENSION_NAMES)
    ]
    if len(vector_names) != 1:
        return vector_names or list(first_vectors)
    # A name takes precedence only over lists that are clearly no embedding, such as tags or coordinates.
    dimension = len(first_vectors[vector_names[0]])
    has_fractions = (first_vectors[vector_names[0]] % 1).any()
    return [
        name
        for name, vector in first_vectors.items()
        if name in vector_names or (len(vector) >= min(dimension, 16) and ((vector % 1).any() or not has_fractions))
    ]


def is_sid_column(cells: Sequence[Any]) -> bool:
    """Return whether all `cells` are SIDs of at least two codes."""
    try:
        return bool(cells) and all(len(parse_sid(str(cell))) > 1 for cell in cells)
    except InvalidInput:
        return False


def select_sid_columns(sample: dict[str, list[Any]], sid_column: str | None) -> list[str]:
    """Return one column of whole SIDs, or one column per level.

    `sid_column` is a name, a pattern such as `code_*`, or the levels' names with commas between them.
    """
    names = list(sample)
    series = _group_numbered_columns(names)
    if sid_column:
        patterns = [sid_column] if sid_column in names else sid_column.split(",")
        labels = [find_column(pattern, [*series, *names], "check --sid-column") for pattern in patterns]
        return [name for label in labels for name in _check_consecutive(series.get(label, [label]))]
    series_columns = {name for members in series.values() for name in members}
    other_names = [*series, *(name for name in names if name not in {*series_columns, *find_id_candidates(names)})]
    other_names = [name for name in other_names if not is_row_index(name)]
    by_name = [name for name in other_names if normalize_name(name) in (_LEVEL_NAMES if name in series else _SID_NAMES)]
    by_name = by_name or [
        name for name in other_names if is_sid_column(sample.get(name, [])) and "<" in str(sample[name][0])
    ]
    # Unless a name or tokens identify the SIDs, ids such as `12-7` may be the SIDs of a map from SID to item.
    by_value = [name for name in (other_names if by_name else names) if is_sid_column(sample.get(name, []))]
    candidates = [*by_name, *by_value, *(other_names if len(other_names) == 1 else [])]
    if by_value and not by_name and len(other_names) > 1:
        candidates += series
    selected = select_candidate(
        "SIDs", "pass --sid-column", names, match_names("sid", names), list(dict.fromkeys(candidates))
    )
    columns = _check_consecutive(series.get(selected, [selected]))
    used_names = {*columns, *find_id_candidates(names), *filter(is_row_index, names), *match_names("row", names)}
    for name in names:
        could_be_level = name not in used_names and (selected in series or _EXTRA_LEVEL.search(name))
        if could_be_level and sample[name] and all(_CODE.fullmatch(str(cell)) for cell in sample[name]):
            raise InvalidInput(
                f"the column {quote_value(name)} could be one more level of the SIDs in {quote_value(selected)}; "
                f"pass --sid-column {quote_value(f'{selected},{name}')} if it is, "
                f"or --sid-column {quote_value(selected)} if not"
            )
    return columns


def _group_numbered_columns(names: Sequence[str]) -> dict[str, list[str]]:
    """Group columns such as dim_0, dim_1, ... under the pattern `dim_*`, in numeric order."""
    series = defaultdict(list)
    for name in names:
        if not is_row_index(name) and (match := _NUMBERED.fullmatch(name)):
            series[f"{match[1]}*{match[3]}".casefold()].append((int(match[2]), name))
    return {label: [name for _, name in sorted(members)] for label, members in series.items() if len(members) > 1}


def _check_consecutive(members: list[str]) -> list[str]:
    for current, following in pairwise(filter(None, map(_NUMBERED.fullmatch, members))):
        if int(following[2]) != int(current[2]) + 1:
            raise InvalidInput(f"numbered columns jump from {quote_value(current[0])} to {quote_value(following[0])}")
    return members
