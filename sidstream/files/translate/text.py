"""Translation of SIDs in strings. Only the digits of each code change."""

import re
from collections.abc import Sequence
from itertools import chain, pairwise
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.errors import InvalidInput
from sidstream.files.translate.translator import ZERO_PADDING_MESSAGE, SidTranslator
from sidstream.serde.row_errors import quote_value
from sidstream.serde.sid import Sid

# Also a token whose `<` is escaped for HTML or for JSON inside a string. That one is rejected, not translated.
TOKEN_PATTERN = r"(?:<|\\u003[cC]|&lt;)(?:s_)?[a-zA-Z]_[0-9]+(?:>|\\u003[eE]|&gt;)"
# Joins the tokens of a list, so that the list can be translated as one string.
LIST_SEPARATOR = "\x1f"

_TOKEN = re.compile(TOKEN_PATTERN)
_DIGITS = re.compile(r"([0-9]+)")
_CODE = r"(?:0|[1-9][0-9]{0,4})"


def has_token(text: str) -> bool:
    return "_" in text and _TOKEN.search(text) is not None


def is_token(value: object) -> bool:
    return isinstance(value, str) and _TOKEN.fullmatch(value) is not None


class TextTranslator:
    """Translates token SIDs (`<a_1><b_2><c_3>`) and numeric ones (`1-2-3`, `[1, 2, 3]`, `1 2 3`)."""

    def __init__(self, translator: SidTranslator) -> None:
        self._translator = translator
        level_count = translator.level_count
        tokens = [rf"<(?:s_)?[{letter}{letter.upper()}]_{_CODE}>" for letter in ascii_lowercase[:level_count]]
        # Tokens are adjacent, or in a list whose quotes may be escaped.
        self._token_sid = re.compile("(" + rf"""[\s,'"\\{LIST_SEPARATOR}]*""".join(tokens) + ")", re.ASCII)
        dashed_pattern, *lists = (
            f"(?:{separator}{_CODE}){{{level_count - 1}}}" for separator in ("-", r"\s*,\s*", r"\s+", r"\s*;\s*")
        )
        list_pattern = "|".join(lists)
        self._numeric_sid = re.compile(
            rf"(\[\s*{_CODE}(?:{list_pattern})\s*\]|(?<![\w.-]){_CODE}(?:{dashed_pattern}|{list_pattern})(?![\w-]|\.[0-9]))",
            re.ASCII,
        )
        # The numbers that may stand between numeric SIDs: padding, and the type that NumPy prints.
        padding = "" if translator.padding in (None, 0) else rf"|\b{translator.padding}\b"
        self._allowed_number = re.compile(rf"(?<!\w)-[0-9]+|dtype=[\w.]+{padding}", re.ASCII)
        # The text of each SID translated so far, and the text of its counterpart.
        self._cache: dict[str, str] = {}
        # The same for strings that are exactly one dashed SID, the usual form, which Arrow looks up faster.
        self._dashed_pattern = f"^{_CODE}{dashed_pattern}$"
        self._dashed_sources = pa.array([], pa.large_string())
        self._dashed_targets = pa.array([], pa.large_string())

    def translate_dashed_sids(self, strings: pa.Array) -> pa.Array | None:
        """Translate large strings that are each null or like `1-2-3`. Return None if any is not."""
        indexes = pc.index_in(strings, self._dashed_sources)
        if indexes.null_count > strings.null_count:
            sources = pc.unique(strings.filter(indexes.is_null())).drop_null()
            if pc.match_substring_regex(sources, self._dashed_pattern).false_count:
                return None
            codes = pc.split_pattern(sources, "-").flatten().cast(pa.int32()).to_numpy()
            sids = self._translator.translate_sids(codes.reshape(len(sources), -1))
            levels = (pa.array(level_codes).cast(pa.string()) for level_codes in sids.T)
            targets = pc.binary_join_element_wise(*levels, "-")
            targets = pc.if_else(sids[:, 0] < 0, self._translator.placeholder or "", targets)
            self._dashed_sources = pa.concat_arrays([self._dashed_sources, sources])
            self._dashed_targets = pa.concat_arrays([self._dashed_targets, targets.cast(pa.large_string())])
            indexes = pc.index_in(strings, self._dashed_sources)
        return self._dashed_targets.take(indexes)

    def translate_texts(self, texts: list[str], numeric: bool) -> tuple[list[str], bool]:
        """Translate the token SIDs of `texts` and, if `numeric`, their numeric SIDs too.

        Returns:
            The new strings, and whether they held any SID.

        Raises:
            InvalidInput: if a token, or with `numeric` a number, is not part of an SID.
        """
        if not numeric and not has_token("\n".join(texts)):
            return texts, False
        if numeric and texts and re.fullmatch(self._dashed_pattern, texts[0]):
            result = self.translate_dashed_sids(pa.array(texts, pa.large_string()))
            if result is not None:
                return result.to_pylist(), True

        token_texts = {}
        numeric_texts = {}
        for text in dict.fromkeys(texts):
            if has_token(text):
                token_texts[text] = self._token_sid.split(text)
            elif numeric:
                numeric_texts[text] = self._numeric_sid.split(text)
        self._check_token_texts(token_texts, numeric)
        self._check_numeric_texts(numeric_texts)

        # The odd parts of each split are SIDs.
        splits = token_texts | numeric_texts
        sid_texts = set(chain.from_iterable(parts[1::2] for parts in splits.values()))
        self._check_zero_padding(numeric_texts, sid_texts)
        self._cache_translations(list(sid_texts.difference(self._cache)))
        translations = {}
        for text, parts in splits.items():
            parts[1::2] = map(self._cache.__getitem__, parts[1::2])
            translations[text] = "".join(parts)
        return list(map(translations.get, texts, texts, strict=True)), bool(sid_texts)

    def find_numeric_sids(self, text: str) -> list[Sid]:
        """Return the groups of numbers in `text` that are written like SIDs and fit the codebook sizes."""
        sizes = self._translator.codebook_sizes.tolist()
        sids = (tuple(map(int, _DIGITS.findall(match))) for match in self._numeric_sid.findall(text))
        return [sid for sid in sids if all(map(int.__lt__, sid, sizes, strict=True))]

    def _check_token_texts(self, splits: dict[str, list[str]], numeric: bool) -> None:
        for text, parts in splits.items():
            remainder = "|".join(parts[::2])
            if "_" in remainder and (token := _TOKEN.search(remainder)):
                raise InvalidInput(
                    f"the token {token[0]} in {quote_value(text)} is not part of a whole SID of "
                    f"{self._translator.level_count} tokens; to leave the field as it is, pass --ignore"
                )
            if numeric and _DIGITS.search(remainder) and self.find_numeric_sids(remainder):
                raise InvalidInput(
                    f"{quote_value(text)} has both tokens and numbers that are written like an SID; "
                    "to translate only its tokens, do not name it with --field"
                )

    def _check_numeric_texts(self, splits: dict[str, list[str]]) -> None:
        for text, parts in splits.items():
            remainder = "|".join(parts[::2])
            if _DIGITS.search(remainder) and (number := _DIGITS.search(self._allowed_number.sub("", remainder))):
                raise InvalidInput(
                    f"the number {number[0][:20]} in {quote_value(text)} is not part of an SID of "
                    f"{self._translator.level_count} codes; if it is padding, pass it as --padding"
                )

    def _check_zero_padding(self, splits: dict[str, list[str]], sid_texts: set[str]) -> None:
        zero_texts = {text for text in sid_texts if not text.strip("0[],;- \t\r\n")}
        if zero_texts and self._translator.padding is None:
            for parts in splits.values():
                if not zero_texts.isdisjoint(parts) and any(map(zero_texts.issuperset, pairwise(parts[1::2]))):
                    raise InvalidInput(ZERO_PADDING_MESSAGE)

    def _cache_translations(self, sid_texts: Sequence[str]) -> None:
        if not sid_texts:
            return
        parts = _DIGITS.split("\0".join(sid_texts))
        codes = np.fromiter(map(int, parts[1::2]), np.int32)
        sids = self._translator.translate_sids(codes.reshape(len(sid_texts), -1))
        parts[1::2] = map(str, sids.ravel().tolist())
        self._cache.update(zip(sid_texts, "".join(parts).split("\0"), strict=True))
        for index in np.flatnonzero(sids[:, 0] < 0).tolist():
            self._cache[sid_texts[index]] = self._translator.placeholder or ""
