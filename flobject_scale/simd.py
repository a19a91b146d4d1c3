"""Explicit vectors for numba kernels, where the auto-vectoriser cannot see the parallelism.

A vector is eight lanes of one dtype. It lowers to LLVM's portable vector type, and so to AVX2, SSE or NEON.
Arithmetic and comparisons work lane by lane, and a scalar operand takes the vector's dtype.
Everything here can be called only from jitted code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 8

Vec = Any  # a vector value, in the annotations of jitted functions
Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: its signature and its code generator

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, LANES), lanes))


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, vector.dtype), _INDEX(0))
    return _shuffle(builder, first, empty, [0] * LANES)


def _common(*operands: Any) -> Vector:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    if len(vectors) != 1:
        raise TypeError(f"expected vectors of one dtype, got {operands}")
    return vectors.pop()


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(Vector(array_type.dtype)).as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Typed:
    """The eight items of a C-contiguous array that start at a flat offset. Bounds are not checked."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=1)

    return Vector(array.dtype)(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Typed:
    """The inverse of `load`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1]), align=1)

    return types.void(array, types.intp, Vector(array.dtype)), build


@intrinsic
def gather(_: Any, array: Any, offsets: Any) -> Typed:
    """The items at eight flat offsets."""
    vector = Vector(array.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        items = ir.Constant(context.get_value_type(vector), ir.Undefined)
        for lane in map(_INDEX, range(LANES)):
            item = builder.load(builder.gep(data, [builder.extract_element(args[1], lane)]))
            items = builder.insert_element(items, item, lane)
        return items

    return vector(array, offsets), build


@intrinsic
def splat(_: Any, scalar: Any) -> Typed:
    """One scalar in every lane."""
    vector = Vector(scalar)
    return vector(scalar), lambda context, builder, _, args: _spread(context, builder, args[0], scalar, vector)


@intrinsic
def lane_numbers(_: Any) -> Typed:
    """0 to 7, as int32."""
    return Vector(types.int32)(), lambda *_: ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Typed:
    vector = _common(chosen, other)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _spread(context, builder, args[1], chosen, vector)
        return builder.select(args[0], first, _spread(context, builder, args[2], other, vector))

    return vector(mask, chosen, other), build


@intrinsic
def count(_: Any, mask: Any) -> Typed:
    """How many lanes are true."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.intp)))

    return types.intp(mask), build


@intrinsic
def cumsum(_: Any, vector: Any) -> Typed:
    """Running sums of float lanes, in three steps. Only the last one crosses the register's halves."""
    zero = LANES
    steps = ([zero, 0, zero, 2, zero, 4, zero, 6], [zero, zero, 1, 1, zero, zero, 5, 5], [zero] * 4 + [3] * 4)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for lanes in steps:
            sums = builder.fadd(sums, _shuffle(builder, sums, ir.Constant(sums.type, [-0.0] * LANES), lanes))
        return sums

    return vector(vector), build


@intrinsic
def last(_: Any, vector: Any) -> Typed:
    """The last lane, in every lane."""
    return vector(vector), lambda _, builder, __, args: _shuffle(builder, args[0], args[0], [LANES - 1] * LANES)


@intrinsic
def sqrt(_: Any, vector: Any) -> Typed:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = ir.FunctionType(args[0].type, [args[0].type])
        name = f"llvm.sqrt.v{LANES}f{vector.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)

    return vector(vector), build


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Typed:
    """Each lane's value as another dtype. Floats are truncated to integers."""
    result = Vector(dtype.instance_type)
    instruction = {
        (types.float32, types.float64): "fpext",
        (types.float64, types.float32): "fptrunc",
        (types.int32, types.float32): "sitofp",
        (types.float32, types.int32): "fptosi",
    }[vector.dtype, result.dtype]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Typed:
    """Each lane's bits as another dtype of the same width."""
    result = Vector(dtype.instance_type)
    return result(vector, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


def _define(function: Any, on_floats: str | None, on_integers: str | None, *, compares: bool = False) -> None:
    """Give an operator its lane-wise meaning: an LLVM instruction, or a comparison's symbol."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Typed:
        vector = _common(left, right)
        floating = isinstance(vector.dtype, types.Float)
        name = on_floats if floating else on_integers
        if name is None:
            raise TypeError(f"{function.__name__} is not defined on {vector}")

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (_spread(context, builder, *operand, vector) for operand in zip(args, (left, right), strict=True))
            if compares:
                return (builder.fcmp_ordered if floating else builder.icmp_signed)(name, a, b)
            return getattr(builder, name)(a, b, flags=["contract"] if floating else [])

        return (Vector(types.boolean) if compares else vector)(left, right), build

    @overload(function)
    def select(left: Any, right: Any) -> Any:
        if not (isinstance(left, Vector) or isinstance(right, Vector)):
            return None

        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.lshift, None, "shl")
_define(operator.rshift, None, "ashr")
_define(operator.eq, "==", "==", compares=True)
_define(operator.lt, "<", "<", compares=True)
_define(operator.gt, ">", ">", compares=True)
