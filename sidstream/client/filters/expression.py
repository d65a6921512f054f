"""The parser of `where` expressions, which use MongoDB's query operators."""

import math
import operator
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from sidstream.errors import InvalidInput

# One expression for all requests of a batch, or one for each.
Where = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None

# Each condition is a pass over one column, so these limits bound the time of a request.
MAX_CONDITION_COUNT = 64
MAX_OPERAND_COUNT = 1024
MAX_NESTING_DEPTH = 8

COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_ATTRIBUTE_OPERATORS = ("$eq", "$ne", "$in", "$nin", *COMPARISONS, "$exists", "$not")


class Condition(NamedTuple):
    """A test of one attribute. `operator` is `$in`, `$exists` or a key of `COMPARISONS`."""

    attribute: str
    operator: str
    # "bool", "keyword" or "number", or None if there are no operands.
    operand_type: str | None
    operands: tuple[Any, ...]


class Combination(NamedTuple):
    """`$and` or `$or` of any number of terms, or `$not` of one."""

    operator: str
    terms: tuple[Expression, ...]


type Expression = Condition | Combination


def parse_where(where: Mapping[str, Any] | None) -> Expression | None:
    """Return the hashable form of `where`, or None if it is None or empty. Attributes are checked on evaluation.

    Raises:
        InvalidInput: if `where` is malformed or exceeds a limit.
    """
    if where is None or (isinstance(where, Mapping) and not where):
        return None
    return _Parser().parse_document(where, 0)


def parse_batch_where(request_count: int, where: Where) -> list[Expression | None]:
    """Return one parsed expression for each of `request_count` requests."""
    if not isinstance(where, list | tuple):
        return [parse_where(where)] * request_count  # type: ignore[arg-type]
    if len(where) != request_count:
        raise InvalidInput(f"`where` has {len(where)} entries for a batch of {request_count} requests")
    return list(map(parse_where, where))


class _Parser:
    """A recursive descent parser that enforces the limits on one expression."""

    def __init__(self) -> None:
        self._condition_count = 0
        self._operand_count = 0

    def parse_document(self, document: Any, depth: int) -> Expression:
        """Parse a mapping whose keys are attribute names, `$and`, `$or` or `$not`."""
        _check_mapping(document, depth, "attribute names or $and, $or, $not")
        terms = []
        for key, value in document.items():
            if key == "$not":
                terms.append(_negate_term(self.parse_document(value, depth + 1)))
            elif key in ("$and", "$or"):
                if not isinstance(value, list | tuple) or not value:
                    raise InvalidInput(f"`where`: {key} takes a nonempty list of expressions, not {value!r:.80}")
                terms.append(_combine_terms(key, [self.parse_document(term, depth + 1) for term in value]))
            elif not isinstance(key, str) or key.startswith("$"):
                raise InvalidInput(f"`where`: expected an attribute name, $and, $or or $not, not {key!r:.80}")
            else:
                terms.append(self._parse_operators(key, value if isinstance(value, Mapping) else {"$eq": value}, depth))
        return _combine_terms("$and", terms)

    def _parse_operators(self, attribute: str, operators: Any, depth: int) -> Expression:
        _check_mapping(operators, depth, f"operators for {attribute!r:.80}")
        terms = []
        for name, operand in operators.items():
            if name == "$not":
                term = self._parse_operators(attribute, operand, depth + 1)
            elif name == "$exists":
                if not isinstance(operand, bool | np.bool_):
                    raise InvalidInput(f"`where`: $exists takes true or false, not {operand!r:.80}")
                term = self._create_condition(attribute, name, ())
            elif name in ("$in", "$nin"):
                operands = operand.tolist() if hasattr(operand, "tolist") else operand
                if not isinstance(operands, list | tuple | set | frozenset):
                    raise InvalidInput(f"`where`: {name} takes a list of values, not {operand!r:.80}")
                term = self._create_condition(attribute, "$in", tuple(operands))
            elif name in _ATTRIBUTE_OPERATORS:
                term = self._create_condition(attribute, name if name in COMPARISONS else "$in", (operand,))
            else:
                raise InvalidInput(f"`where`: unknown operator {name!r:.80}; use {', '.join(_ATTRIBUTE_OPERATORS)}")
            is_negated = name in ("$not", "$ne", "$nin") or (name == "$exists" and not operand)
            terms.append(_negate_term(term) if is_negated else term)
        return _combine_terms("$and", terms)

    def _create_condition(self, attribute: str, name: str, operands: tuple[Any, ...]) -> Condition:
        self._condition_count += 1
        self._operand_count += len(operands)
        if self._condition_count > MAX_CONDITION_COUNT:
            raise InvalidInput(f"`where` has more than {MAX_CONDITION_COUNT} conditions; combine values with $in")
        if self._operand_count > MAX_OPERAND_COUNT:
            raise InvalidInput(f"`where` has more than {MAX_OPERAND_COUNT} values")
        typed_operands = [_normalize_operand(attribute, operand) for operand in operands]
        operand_types = {operand_type for operand_type, _ in typed_operands}
        if len(operand_types) > 1:
            raise InvalidInput(f"`where`: the values for {attribute!r:.80} mix the types {sorted(operand_types)}")
        return Condition(attribute, name, next(iter(operand_types), None), tuple(value for _, value in typed_operands))


def _check_mapping(value: Any, depth: int, key_description: str) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise InvalidInput(f"`where` nests $and, $or and $not more than {MAX_NESTING_DEPTH} deep")
    if not isinstance(value, Mapping) or not value:
        raise InvalidInput(f"`where`: expected a nonempty mapping of {key_description}, not {value!r:.80}")


def _normalize_operand(attribute: str, operand: Any) -> tuple[str, Any]:
    """Return the operand's type name, and its value as a bool, str or float."""
    if isinstance(operand, bool | np.bool_):
        return "bool", bool(operand)
    if isinstance(operand, str):
        return "keyword", str(operand)
    if isinstance(operand, Real):
        try:
            if not math.isnan(operand):
                return "number", float(operand) + 0.0
        except OverflowError:
            raise InvalidInput(f"`where`: a value for {attribute!r:.80} is outside the range of float64") from None
    raise InvalidInput(
        f"`where`: a value for {attribute!r:.80} must be a bool, a string or a number, not {operand!r:.80}; "
        "use $in for several values and $exists for an unset attribute"
    )


def _combine_terms(name: str, terms: list[Expression]) -> Expression:
    return terms[0] if len(terms) == 1 else Combination(name, tuple(terms))


def _negate_term(term: Expression) -> Expression:
    return Combination("$not", (term,))
