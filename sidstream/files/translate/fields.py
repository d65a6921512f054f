"""Which fields of a file are translated, and the translation of parsed values, one field at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import accumulate, chain, islice, pairwise
from types import NoneType
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.errors import InvalidInput
from sidstream.files.translate.text import LIST_SEPARATOR, TOKEN_PATTERN, TextTranslator, has_token, is_token
from sidstream.files.translate.translator import SidTranslator
from sidstream.serde.row_errors import format_examples, quote_value
from sidstream.serde.sid import Sid, format_sid

# How many values of each batch are searched for SIDs in a field that is not named.
SAMPLE_SIZE = 200
# Once some field is named, fewer issued SIDs than this in another may be chance, as in a version number.
_MIN_EVIDENCE_COUNT = 8
# Objects with more distinct keys than this are maps, such as from user id to history.
_MAX_FIELD_COUNT = 256


def matches_path(pattern: str, path: str) -> bool:
    """Return whether `pattern` names the field at `path`, or one that contains it."""
    return f"{path}.".startswith(f"{pattern}.") or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


class FieldTranslator:
    """Translates named fields whole, and only the tokens of other fields.

    A path is the keys that lead to a field, joined by dots. Lists add nothing to it.

    Args:
        translator: maps the SIDs.
        field_patterns: path patterns of the fields that hold SIDs.
        ignore_patterns: path patterns of the fields that are neither translated nor checked.
    """

    def __init__(
        self, translator: SidTranslator, field_patterns: Sequence[str] = (), ignore_patterns: Sequence[str] = ()
    ) -> None:
        self.translator = translator
        self.field_patterns = field_patterns
        self.ignore_patterns = ignore_patterns
        self._text_translator = TextTranslator(translator)
        # Every path seen, and whether any SID was translated there.
        self._has_sids: dict[str, bool] = {}
        # For each field that is not named, a sample of its values that are written like SIDs.
        self._candidates: defaultdict[str, set[Sid]] = defaultdict(set)

    def is_named(self, path: str) -> bool:
        return any(matches_path(pattern, path) for pattern in self.field_patterns)

    def is_ignored(self, path: str) -> bool:
        return any(matches_path(pattern, path) for pattern in self.ignore_patterns)

    def translate_values(self, values: list[Any], path: str) -> list[Any]:
        """Translate the values that many records have at `path`. Dicts are modified in place.

        Returns:
            The new values, which are `values` itself if the list needs no change.

        Raises:
            InvalidInput: if a named field has anything but SIDs and padding, or any field a partial token SID.
        """
        value_types = set(map(type, values))
        if value_types <= {NoneType} or (path and self.is_ignored(path)):
            return values
        if len(value_types) > 1:
            return _map_groups(values, type, lambda group: self.translate_values(group, path))
        if dict in value_types:
            self._translate_objects(values, path)
            return values
        if list in value_types:
            return self._translate_lists(values, path)

        is_named = self.is_named(path)
        with self._visit_field(path):
            if str in value_types:
                result, has_sids = self._text_translator.translate_texts(values, is_named)
                self._has_sids[path] |= has_sids
                if not is_named:
                    self._sample_candidates(values, path)
                return result
            for value in values if is_named else ():
                if type(value) is not int or (value >= 0 and value != self.translator.padding):
                    raise InvalidInput("expected SIDs as strings or lists of integers, but found other values")
        return values

    def translate_code_lists(self, lists: pa.Array, path: str) -> pa.Array:
        """Translate Arrow lists of integers if `path` is named."""
        with self._visit_field(path):
            if not self.is_named(path):
                self._sample_candidates(lists.drop_null()[:SAMPLE_SIZE].to_pylist(), path)
                return lists
            result, has_sids = self.translator.translate_code_lists(lists)
            self._has_sids[path] |= has_sids
            return result

    def translate_strings(self, strings: pa.Array, path: str) -> pa.Array:
        """Translate Arrow large strings, not all null, making as few Python objects as possible."""
        if self.is_named(path):
            with self._visit_field(path):
                if (result := self._text_translator.translate_dashed_sids(strings)) is not None:
                    self._has_sids[path] = True
                    return result
        elif not pc.match_substring_regex(strings, TOKEN_PATTERN).true_count:
            # Nothing changes, but the field is checked for numeric SIDs.
            self.translate_values(strings.drop_null()[:SAMPLE_SIZE].to_pylist(), path)
            return strings
        encoded = strings.dictionary_encode()
        translated = self.translate_values(encoded.dictionary.to_pylist(), path)
        return pa.array(translated, pa.large_string()).take(encoded.indices)

    def check_complete(self) -> list[str]:
        """Check, after the last record, that no SIDs were left in the old version.

        Returns:
            Lines for the user: the fields that were translated, and any that only resemble SIDs.

        Raises:
            InvalidInput: if a named field held no SID, another field holds issued SIDs, or no SID was found.
        """
        translated_paths = [path for path, has_sids in self._has_sids.items() if has_sids]
        for pattern in self.field_patterns:
            if not any(matches_path(pattern, path) for path in translated_paths):
                raise InvalidInput(
                    f"--field {quote_value(pattern)} names no field that holds SIDs of {self.translator.level_count} "
                    f"codes; the fields are {_format_paths(list(self._has_sids))}"
                )
        notes = [f"translated {_format_paths(translated_paths)}"]
        untranslated = {}
        for path, candidates in self._candidates.items():
            sids = sorted(candidates)
            issued = [sid for sid, new in zip(sids, self.translator.lookup_sids(sids), strict=True) if new]
            if 2 * len(issued) < max(len(sids), 1):
                continue
            if self.field_patterns and len(issued) < _MIN_EVIDENCE_COUNT:
                notes.append(
                    f"left {_format_paths([path])} unchanged; if {format_sid(issued[0])} there is an SID, "
                    "run again with --field for it too"
                )
            else:
                untranslated[path] = issued[0]
        if untranslated:
            raise InvalidInput(
                f"values such as {format_sid(next(iter(untranslated.values())))} in "
                f"{_format_paths(list(untranslated))} are SIDs of the --from version, and would stay in it; "
                "name each field with --field to translate it, or with --ignore to leave it"
            )
        if not translated_paths:
            raise InvalidInput(
                "holds no SIDs written as tokens; name the fields of SIDs with --field. "
                f"The fields are {_format_paths(list(self._has_sids))}"
            )
        return notes

    @contextmanager
    def _visit_field(self, path: str) -> Iterator[None]:
        """Record that `path` exists, and prefix errors with it."""
        self._has_sids.setdefault(path, False)
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"field {_format_paths([path])}: {error}") from None

    def _translate_objects(self, objects: list[dict[str, Any]], path: str) -> None:
        keys = dict.fromkeys(chain.from_iterable(objects))
        if has_token("\n".join(keys)):
            raise InvalidInput(f"the keys of {_format_paths([path])} hold SIDs, and keys are not translated")
        if len(keys) <= _MAX_FIELD_COUNT:
            for key in keys:
                owners = [entry for entry in objects if key in entry]
                self._translate_entries(owners, [key] * len(owners), join_path(path, key))
            return
        # The keys that no pattern singles out share the path `*`, so that they are translated as one batch.
        patterns = [*self.field_patterns, *self.ignore_patterns]
        key_patterns = {*patterns, *chain.from_iterable(pattern.split(".") for pattern in patterns)} - {"*"}
        groups: defaultdict[str, tuple[list[dict[str, Any]], list[str]]] = defaultdict(lambda: ([], []))
        for owner in objects:
            for key in owner:
                owners, group_keys = groups[key if any(matches_path(pattern, key) for pattern in key_patterns) else "*"]
                owners.append(owner)
                group_keys.append(key)
        for name, (owners, group_keys) in groups.items():
            self._translate_entries(owners, group_keys, join_path(path, name))

    def _translate_entries(self, owners: list[dict[str, Any]], keys: list[str], path: str) -> None:
        values = list(map(dict.__getitem__, owners, keys, strict=True))
        if (result := self.translate_values(values, path)) is not values:
            for owner, key, value in zip(owners, keys, result, strict=True):
                owner[key] = value

    def _translate_lists(self, lists: list[list[Any]], path: str) -> list[Any]:
        elements = list(chain.from_iterable(lists))
        element_types = set(map(type, elements))
        if element_types - {NoneType} == {int}:
            return self._translate_integer_lists(lists, path)
        if element_types - {NoneType} in ({float}, {msgspec.Raw}) and not self.is_named(path):
            # A data frame with missing values writes the code 7 as 7.0.
            self._sample_candidates(list(map(_convert_whole_floats, lists[:SAMPLE_SIZE])), path)
            return lists
        if len(element_types - {NoneType}) > 1 and len(set(map(_get_element_types, lists))) > 1:
            return _map_groups(lists, _get_element_types, lambda group: self._translate_lists(group, path))
        if element_types == {str} and any(map(is_token, elements[:SAMPLE_SIZE])):
            texts = self.translate_values(list(map(LIST_SEPARATOR.join, lists)), path)
            return [
                text.split(LIST_SEPARATOR) if original else original
                for text, original in zip(texts, lists, strict=True)
            ]
        result = self.translate_values(elements, path)
        if result is elements:
            return lists
        return [result[start:end] for start, end in pairwise(accumulate(map(len, lists), initial=0))]

    def _translate_integer_lists(self, lists: list[list[Any]], path: str) -> list[Any]:
        with self._visit_field(path):
            if not self.is_named(path):
                self._sample_candidates(lists, path)
                return lists
            try:
                array = pa.array(lists, pa.large_list(pa.int64()))
            except OverflowError, pa.ArrowInvalid:
                raise InvalidInput("an integer is too large to be a code") from None
        return self.translate_code_lists(array, path).to_pylist()

    def _sample_candidates(self, values: list[Any], path: str) -> None:
        """Collect what looks like SIDs in the first of `values`, which are strings or lists of integers."""
        candidates = self._candidates[path]
        for value in islice(filter(None, values), SAMPLE_SIZE):
            if len(candidates) >= SAMPLE_SIZE:
                return
            if isinstance(value, list):
                value = [code for code in value if code is not None and code >= 0]
                if len(value) % self.translator.level_count:
                    continue
            candidates.update(self._text_translator.find_numeric_sids(str(value)))


def _convert_whole_floats(values: list[Any]) -> list[int]:
    """Return `values` as integers, without nulls and NaN, or an empty list if any has a fraction."""
    codes = []
    for value in values:
        if value is None or math.isnan(number := float(value)):
            continue
        if not number.is_integer():
            return []
        codes.append(int(number))
    return codes


def _get_element_types(values: list[Any]) -> frozenset[type]:
    return frozenset(map(type, values))


def _map_groups(
    values: list[Any], get_key: Callable[[Any], object], translate: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """Call `translate` on each group of `values` with one key, and return the results in the original order."""
    keys = list(map(get_key, values))
    groups = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    results = {key: iter(translate(group)) for key, group in groups.items()}
    return [next(results[key]) for key in keys]


def _format_paths(paths: Sequence[str]) -> str:
    """A whole line or record has the empty path, which the pattern `*` names."""
    return format_examples((path or "*" for path in paths), 20) or "none"
