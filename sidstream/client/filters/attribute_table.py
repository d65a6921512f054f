"""The attributes of a trie's rows, and the evaluation of `where` expressions on them."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.client.filters.bitmap import Bitmap
from sidstream.client.filters.columns import NumberColumn, TermColumn
from sidstream.client.filters.expression import COMPARISONS, Condition, Expression
from sidstream.core.arrays import Ints
from sidstream.errors import InvalidInput
from sidstream.limits import MAX_KEYWORDS
from sidstream.serde.attributes import (
    AttributeSchema,
    AttributeType,
    AttributeValues,
    infer_attribute_type,
    merge_attribute_schemas,
)

# Attribute name -> a sequence, or a NumPy or Arrow array, with one value for each item.
type AttributeColumns = Mapping[str, Any] | pa.Table

_ARROW_TYPES = {
    "bool": pa.bool_(),
    "keyword": pa.large_string(),
    "keywords": pa.large_list(pa.large_string()),
    "number": pa.float64(),
}
# The ranker evaluates the expressions of a batch again after its search.
_MAX_CACHED_BITMAPS = 16


class AttributeTable:
    """One column for each attribute. It changes in place, so the caller must serialize all calls."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.schema: dict[str, AttributeType] = {}
        self._columns: dict[str, NumberColumn | TermColumn] = {}
        self._cached_bitmaps: dict[Expression, Bitmap] = {}

    def load_columns(self, columns: AttributeColumns, types: AttributeSchema, order: Ints) -> None:
        """Fill an empty table. Row `i` gets the values at `order[i]`. A type that `types` lacks is inferred.

        Raises:
            InvalidInput: if a column has the wrong length or type.
        """
        if isinstance(columns, pa.Table):
            columns = dict(zip(columns.column_names, columns.columns, strict=True))
        for name, values in columns.items():
            try:
                attribute_type = types.get(name) or infer_attribute_type(values)
                self.schema = merge_attribute_schemas(self.schema, {name: attribute_type})
                array = _convert_column(values, attribute_type)
                if len(array) != len(order):
                    raise InvalidInput(f"it has {len(array):,} values for {len(order):,} items")
                self._columns[name] = self._create_column(array.take(order), attribute_type)
            except (InvalidInput, pa.ArrowException, TypeError, OverflowError, UnicodeEncodeError) as error:
                raise InvalidInput(f"invalid column for the attribute {name!r}: {error}") from None
        self.declare_attributes(types)

    def declare_attributes(self, schema: AttributeSchema) -> None:
        """Add the new attributes of `schema`, unset in every row. Raise InvalidInput if it changes a type."""
        merged_schema = merge_attribute_schemas(self.schema, schema)
        for name in merged_schema.keys() - self._columns.keys():
            self._columns[name] = self._create_column(pa.array([], _ARROW_TYPES[schema[name]]), schema[name])
        self.schema = merged_schema

    def take_rows(self, rows: Ints, capacity: int) -> Self:
        """Return a new table of `rows`, in that order."""
        result = type(self)(capacity)
        result.schema = self.schema
        result._columns = {name: column.take_rows(rows, capacity) for name, column in self._columns.items()}
        return result

    def get_values(self, row: int) -> AttributeValues:
        values: dict[str, Any] = {name: self._columns[name].get_value(row) for name in self.schema}
        return {
            name: value[0] if self.schema[name] in ("bool", "keyword") else value
            for name, value in values.items()
            if value is not None
        }

    def set_values(self, row: int, values: AttributeValues) -> None:
        """Replace the row's attributes with `values`, which are validated."""
        self._cached_bitmaps.clear()
        for name, column in self._columns.items():
            value: Any = values.get(name)
            if isinstance(value, bool | str):
                value = [value]
            column.set_value(row, value)

    def evaluate_expression(self, expression: Expression) -> Bitmap:
        """Return the rows that match, in a bitmap that is never modified. The bits of unused rows are arbitrary.

        Raises:
            InvalidInput: if `expression` has an unknown attribute, or an operator or value of the wrong type.
        """
        if expression not in self._cached_bitmaps:
            if len(self._cached_bitmaps) == _MAX_CACHED_BITMAPS:
                del self._cached_bitmaps[next(iter(self._cached_bitmaps))]
            self._cached_bitmaps[expression] = self._evaluate_term(expression)
        return self._cached_bitmaps[expression]

    def _evaluate_term(self, term: Expression) -> Bitmap:
        if isinstance(term, Condition):
            self._check_condition(term)
            return self._columns[term.attribute].evaluate_condition(term)
        if term.operator == "$not":
            return ~self._evaluate_term(term.terms[0])
        return reduce(operator.iand if term.operator == "$and" else operator.ior, map(self._evaluate_term, term.terms))

    def _check_condition(self, condition: Condition) -> None:
        name = condition.attribute
        if (attribute_type := self.schema.get(name)) is None:
            declared_names = ", ".join(self.schema) or "none"
            raise InvalidInput(f"`where` has the unknown attribute {name!r:.80}; declared attributes: {declared_names}")
        if condition.operator in COMPARISONS and attribute_type != "number":
            raise InvalidInput(f"`where`: {condition.operator} needs a number, but {name!r} has type {attribute_type}")
        if condition.operand_type not in (None, attribute_type.removesuffix("s")):
            raise InvalidInput(
                f"`where`: {name!r} has type {attribute_type}, but {condition.operands[0]!r:.80} is a "
                f"{condition.operand_type}"
            )

    def _create_column(self, array: pa.Array, attribute_type: AttributeType) -> NumberColumn | TermColumn:
        if attribute_type == "number":
            values = array.to_numpy(zero_copy_only=False)
            if np.isinf(values).any():
                raise InvalidInput("a number is infinite")
            return NumberColumn(values, self._capacity)
        if attribute_type == "keywords":
            lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
            terms = array.flatten()
            if terms.null_count or lengths.max(initial=0) > MAX_KEYWORDS:
                raise InvalidInput(f"each list must have at most {MAX_KEYWORDS} strings, and no None")
        else:
            lengths = np.where(array.is_null().to_numpy(zero_copy_only=False), -1, 1)
            terms = array.drop_null()
        encoded = terms.dictionary_encode()
        return TermColumn(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), lengths, self._capacity)


def _convert_column(values: Any, attribute_type: AttributeType) -> pa.Array:
    """Convert a column to the attribute's Arrow type, with NaN as null. Reject a cast between attribute types."""
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if array.null_count == len(array):
        return pa.nulls(len(array), _ARROW_TYPES[attribute_type])
    is_valid = infer_attribute_type(array.drop_null()) == attribute_type
    if is_valid and attribute_type == "keywords" and len(terms := array.flatten().drop_null()):
        is_valid = infer_attribute_type(terms) == "keyword"
    if not is_valid:
        raise InvalidInput(f"its values are {array.type}, but its type is {attribute_type}")
    return array.cast(_ARROW_TYPES[attribute_type])
