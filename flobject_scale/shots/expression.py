"""The language of `--where`: a small part of Python's syntax, worked out on Arrow columns.

`ast` parses the text. Nothing is compiled or run: each permitted node maps to a `pyarrow.compute` function, and any
other node is refused. As in SQL, a comparison with a lacking value is null, and `false and null` is false.
"""

import ast
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.names import FLAGS, MAX_EXPRESSION_LENGTH

Values: TypeAlias = pa.Array | pa.ChunkedArray | pa.Scalar

_LOGIC: dict[type, Callable] = {ast.And: pc.and_kleene, ast.Or: pc.or_kleene}
_ARITHMETIC: dict[type, Callable] = {ast.Add: pc.add, ast.Sub: pc.subtract, ast.Mult: pc.multiply, ast.Div: pc.divide}
_COMPARISONS: dict[type, Callable] = {
    ast.Eq: pc.equal,
    ast.NotEq: pc.not_equal,
    ast.Lt: pc.less,
    ast.LtE: pc.less_equal,
    ast.Gt: pc.greater,
    ast.GtE: pc.greater_equal,
}

_NUMBER = pa.float64()
FLAG = pa.bool_()
_TEXT = pa.string()
_VECTOR = pa.list_(pa.float32())
_SHOT_FLAGS = pa.list_(pa.string())
_TYPE_NAMES = {
    _NUMBER: "number",
    FLAG: "flag",
    _TEXT: "text",
    _VECTOR: "vector",
    _SHOT_FLAGS: "list",
    pa.null(): "no value yet",
}

_SYNTAX = "write columns, numbers and 'text' with + - * /, == != < <= > >=, in, is None, and, or, not"
_TOO_DEEP = "the expression is nested too deeply; simplify it"


class _ColumnError(Exception):
    """A name is unknown, or a value has the wrong type for its place. A list of the columns helps with both."""


class Expression:
    """A condition on rows, or a number for each. Making one checks its syntax, names and types against `columns`."""

    def __init__(self, text: str, columns: Mapping[str, pa.DataType], result: pa.DataType = FLAG) -> None:
        self.result = result
        self._tree = _parsed(text)
        self.text = text.strip()
        self.names = _names_in(self._tree)
        known_names = [name for name in self.names if name in columns]
        no_rows = pa.schema([(name, columns[name]) for name in known_names]).empty_table()
        try:
            self.evaluate(no_rows)
        except _ColumnError as error:
            raise UsageError(f"{error}. The columns are {_listing(columns)}") from None
        if not self.names:
            raise UsageError(f"`{self.text}` names no column. The columns are {_listing(columns)}")

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the result for each row, or null where that depends on a value that the row lacks."""
        try:
            return _value_as(self.result, self._tree, rows)
        except RecursionError:
            raise UsageError(_TOO_DEEP) from None
        except (OverflowError, UnicodeError):
            raise UsageError("the expression has a number that is too large, or text that is not Unicode") from None


def pending_column(name: str) -> str:
    """Return the name of the optional column of flags that marks the rows for which `name` is not computed yet."""
    return f"{name} is pending"


def normalised(text: str) -> str:
    """Return an expression in one spelling, whatever its spaces, quotes and spare brackets."""
    try:
        return ast.unparse(_parsed(text))
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None


def _parsed(text: str) -> ast.expr:
    """Return the syntax tree of an expression. Raises `UsageError` if it is too long, too deep or not Python."""
    if not isinstance(text, str):
        raise UsageError(f"`where` takes one expression as a string, not {type(text).__name__}")
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise UsageError(f"an expression may have {MAX_EXPRESSION_LENGTH:,} characters, and this has {len(text):,}")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise UsageError(f"cannot read the expression {text!r}; {_SYNTAX}") from None
    except (RecursionError, MemoryError):  # the parser raises either when its stack is full
        raise UsageError(_TOO_DEEP) from None


def _value(node: ast.expr, rows: pa.Table) -> Values:
    """Return a node's value for each row, or a scalar if it names no column. Numbers are float64."""
    match node:
        case ast.Name(id=name):
            if name not in rows.column_names:
                raise _ColumnError(f"there is no column `{name}`")
            return _as_number(rows[name]) if _is_number(rows[name].type) else rows[name]
        case ast.Constant(value=bool() | str() as constant):
            return pa.scalar(constant)
        case ast.Constant(value=int() | float() as number):
            return pa.scalar(float(number))
        case ast.BoolOp(op=operator, values=operands):
            return reduce(_LOGIC[type(operator)], [_value_as(FLAG, operand, rows) for operand in operands])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return pc.invert(_value_as(FLAG, operand, rows))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return pc.negate(_value_as(_NUMBER, operand, rows))
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _ARITHMETIC:
            compute = _ARITHMETIC[type(operator)]
            return _as_number(compute(_value_as(_NUMBER, left, rows), _value_as(_NUMBER, right, rows)))
        case ast.Subscript(value=vector, slice=ast.Constant(value=int() as index)):
            return _element(vector, int(index), rows)
        case ast.Compare():
            return _chain_of_comparisons(node, rows)
    raise UsageError(f"an expression cannot have `{ast.unparse(node)}`; {_SYNTAX}")


def _value_as(wanted: pa.DataType, node: ast.expr, rows: pa.Table) -> Values:
    """Evaluate a node, and check that its values have the wanted type."""
    return _checked(wanted, _value(node, rows), node)


def _checked(wanted: pa.DataType, values: Values, node: ast.expr) -> Values:
    """Return a node's values if they have the wanted type. A column with no value yet can be of any."""
    if pa.types.is_null(values.type):
        return values.cast(wanted)
    if values.type != wanted:
        given = _TYPE_NAMES[values.type]
        raise _ColumnError(f"`{ast.unparse(node)}` is a {given}, where a {_TYPE_NAMES[wanted]} is needed")
    return values


def _chain_of_comparisons(node: ast.Compare, rows: pa.Table) -> Values:
    """Work out a comparison, which may have several steps, as in `2 < duration < 8`."""
    # Each operand is worked out once. Otherwise the cost of nested chains would double at each level.
    values_by_operand: dict[ast.expr, Values] = {}

    def value_of(operand: ast.expr) -> Values:
        """Return an operand's values, which are computed at the first call."""
        if operand not in values_by_operand:
            values_by_operand[operand] = _value(operand, rows)
        return values_by_operand[operand]

    steps = []
    for operator, (left, right) in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
        if isinstance(operator, ast.Is | ast.IsNot):
            if not (isinstance(right, ast.Constant) and right.value is None):
                raise UsageError("`is` is only for `is None` and `is not None`; compare values with ==")
            step = _is_none(left, value_of(left), rows)
        elif isinstance(operator, ast.In | ast.NotIn):
            step = _is_in(left, right, value_of)
        else:
            step = _compared(_COMPARISONS[type(operator)], left, right, value_of)
        steps.append(pc.invert(step) if isinstance(operator, ast.IsNot | ast.NotIn) else step)
    return reduce(pc.and_kleene, steps)


def _is_none(operand: ast.expr, values: Values, rows: pa.Table) -> Values:
    """Tell for each row whether a value is lacking. That is unknown while a column that it uses is not computed."""
    is_none = pc.is_null(values)
    for name in _names_in(operand):
        if pending_column(name) in rows.column_names:
            is_none = pc.if_else(rows[pending_column(name)], pa.scalar(None, FLAG), is_none)
    return is_none


def _names_in(tree: ast.expr) -> list[str]:
    return sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})


def _compared(compare: Callable, left: ast.expr, right: ast.expr, value_of: Callable[[ast.expr], Values]) -> Values:
    """Compare two numbers, two flags or two texts, and raise if the two sides differ in type.

    The right side's type is the one that both must have. If it has none of those three, the left side's is taken, and
    failing that a number is expected.
    """
    types = (value_of(side).type for side in (right, left))
    common_type = next((data_type for data_type in types if data_type in (_NUMBER, FLAG, _TEXT)), _NUMBER)
    return compare(_checked(common_type, value_of(left), left), _checked(common_type, value_of(right), right))


def _is_in(left: ast.expr, right: ast.expr, value_of: Callable[[ast.expr], Values]) -> Values:
    """Work out `codec in ('h264', 'hevc')`, `'2024' in source` or `'static' in flags`."""
    if isinstance(right, ast.Tuple | ast.List) and right.elts:
        return reduce(pc.or_kleene, [_compared(pc.equal, left, choice, value_of) for choice in right.elts])
    if not (isinstance(left, ast.Constant) and isinstance(left.value, str)):
        raise UsageError("write `in` as in `codec in ('h264', 'hevc')`, `'2024' in source` or `'static' in flags`")
    container = value_of(right)
    if container.type == _SHOT_FLAGS:
        if left.value not in FLAGS:
            raise UsageError(f"there is no flag {left.value!r}; choose from {', '.join(FLAGS)}")
        container = pc.binary_join(container, " ")
    return pc.match_substring(_checked(_TEXT, container, right), left.value)


def _element(vector: ast.expr, index: int, rows: pa.Table) -> Values:
    """Evaluate `vector[index]` for each row. Raises if a vector is too short."""
    vectors = _value_as(_VECTOR, vector, rows)
    length = pc.min(pc.list_value_length(vectors)).as_py()
    if length is not None and index >= length:
        raise UsageError(f"`{ast.unparse(vector)}` has {length} numbers, counted from 0, and so no [{index}]")
    return _as_number(pc.list_element(vectors, pa.scalar(index, pa.int64())))


def _is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def _as_number(values: Values) -> Values:
    """Return numbers as float64. NaN becomes null, or every comparison with it would silently be false."""
    numbers = values.cast(_NUMBER)
    return pc.if_else(pc.is_nan(numbers), pa.scalar(None, _NUMBER), numbers)


def _listing(columns: Mapping[str, pa.DataType]) -> str:
    """Return the columns' names by type, as in "start, end (number); source (text)"."""
    by_type: dict[str, list[str]] = {}
    for name, data_type in columns.items():
        by_type.setdefault(_TYPE_NAMES[_NUMBER if _is_number(data_type) else data_type], []).append(name)
    return "; ".join(f"{', '.join(names)} ({type_name})" for type_name, names in by_type.items())
