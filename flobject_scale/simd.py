"""Explicit vectors for numba kernels, where the auto-vectoriser cannot see the parallelism.

A vector is 32 bytes of one dtype: 8 float32 or int32, 16 uint16, or 32 uint8. It lowers to LLVM's portable vector
type, and so to AVX2, SSE or NEON. Arithmetic and comparisons work lane by lane, and a scalar operand takes the
vector's dtype. Arrays are C-contiguous, offsets are flat, and bounds are not checked.
Everything here can be called only from jitted code.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 8  # of 32 bits
WIDE = 16  # lanes of 16 bits

Vec = Any  # a vector value, in the annotations of jitted functions
Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: its signature and its code generator

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int | None = None) -> None:
        self.dtype, self.lanes = dtype, lanes or 256 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(chosen)), chosen))


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, vector.dtype), _INDEX(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def _common(*operands: Any) -> Vector:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    if len(vectors) != 1:
        raise TypeError(f"expected vectors of one dtype, got {operands}")
    return vectors.pop()


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int | None = None) -> Any:
    if array_type.layout != "C":
        raise TypeError("vectors are loaded from C-contiguous arrays only")
    pointer = context.get_value_type(Vector(array_type.dtype, lanes)).as_pointer()
    return builder.bitcast(builder.gep(context.make_array(array_type)(context, builder, array).data, [offset]), pointer)


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """One of LLVM's own functions on vectors."""
    kind = operands[0].type
    element = kind.element.intrinsic_name
    shape = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.v{kind.count}{element}")
    return builder.call(function, operands)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Typed:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=1)

    return Vector(array.dtype)(array, types.intp), build


@intrinsic
def load_doubles(_: Any, array: Any, offset: Any) -> Typed:
    """Eight float64, twice a vector's usual size, so that they match the lanes of a float32 vector."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], LANES), align=1)

    return Vector(array.dtype, LANES)(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Typed:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector.lanes), align=1)

    return types.void(array, types.intp, Vector(array.dtype, vector.lanes)), build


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
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.intp)))

    return types.intp(mask), build


@intrinsic
def total(_: Any, vector: Any) -> Typed:
    """The sum of the float32 lanes, in an order that is the same on every processor."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for distance in (4, 2, 1):
            sums = builder.fadd(sums, _shuffle(builder, sums, sums, (lane ^ distance for lane in range(LANES))))
        return builder.extract_element(sums, _INDEX(0))

    return vector.dtype(vector), build


@intrinsic
def sums_before(_: Any, vector: Any) -> Typed:
    """For each float32 lane, the sum of the lanes below it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)

        def raised(values: Any, distance: int) -> Any:
            return _shuffle(builder, zeros, values, range(LANES - distance, 2 * LANES - distance))

        sums = builder.fadd(raised(args[0], 1), raised(args[0], 2))
        for distance in (2, 4):
            sums = builder.fadd(sums, raised(sums, distance))
        return sums

    return vector(vector), build


@intrinsic
def square_root(_: Any, vector: Any) -> Typed:
    return vector(vector), lambda context, builder, _, args: _call(builder, "sqrt", args[0].type, args[0])


@intrinsic
def transpose(
    _: Any, source: Any, offset: Any, stride: Any, target: Any, target_offset: Any, target_stride: Any
) -> Typed:
    """A square of vectors that lie a stride apart, into another: their first lanes, their second, and so on."""
    lanes = Vector(source.dtype).lanes
    half = lanes // 2

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def addresses(array_type: Any, array: Any, start: Any, step: Any) -> list[Any]:
            starts = (builder.add(start, builder.mul(step, step.type(row))) for row in range(lanes))
            return [_address(context, builder, array_type, array, each) for each in starts]

        def woven(first: Any, second: Any, upper: int) -> Any:
            """Interleaved within each half of the register, which is the shuffle that processors do fastest."""
            picks = (base + upper * half // 2 + n for base in (0, half) for n in range(half // 2))
            return _shuffle(builder, first, second, (pick + side for pick in picks for side in (0, lanes)))

        rows = [builder.load(address, align=1) for address in addresses(source, *args[:3])]
        groups = [rows[:half], rows[half:]]
        for _ in range(half.bit_length() - 1):
            groups = [[woven(group[n // 2], group[n // 2 + half // 2], n % 2) for n in range(half)] for group in groups]
        for number, address in enumerate(addresses(target, *args[3:])):
            base = number // half * half
            picks = [*range(base, base + half), *range(lanes + base, lanes + base + half)]
            builder.store(
                _shuffle(builder, groups[0][number % half], groups[1][number % half], picks), address, align=1
            )

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), build


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Typed:
    """Each lane's value as another dtype: a float32 as an integer, without its fraction, or any as float32."""
    result = Vector(dtype.instance_type, vector.lanes)
    instruction = "fptoui" if result.dtype == types.uint8 else "fptosi" if vector.dtype == types.float32 else "sitofp"
    if vector.dtype == types.float64:
        instruction = "fptrunc"

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Typed:
    """The same bits as another dtype."""
    result = Vector(dtype.instance_type)
    return result(vector, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def average(_: Any, first: Any, second: Any) -> Typed:
    """Of bytes, rounded up."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(ir.IntType(16), first.lanes)
        one = ir.Constant(wide, [1] * first.lanes)
        total = builder.add(builder.add(builder.zext(args[0], wide), builder.zext(args[1], wide)), one)
        return builder.trunc(builder.lshr(total, one), args[0].type)

    return first(first, first), build


@intrinsic
def byte_distance(_: Any, first: Any, first_offset: Any, second: Any, second_offset: Any) -> Typed:
    """The sum of absolute differences between two runs of 128 bytes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(_INDEX, 128)
        a, b = (
            builder.zext(builder.load(_address(context, builder, kind, place[0], place[1], 128), align=1), wide)
            for kind, place in ((first, args[:2]), (second, args[2:]))
        )
        return _call(
            builder, "vector.reduce.add", _INDEX, _call(builder, "abs", wide, builder.sub(a, b), cgutils.false_bit)
        )

    return types.int32(first, types.intp, second, types.intp), build


def _define(function: Any, floats: str | None, signed: str | None, unsigned: str | None = None) -> None:
    """Give an operator its lane-wise meaning: an LLVM instruction or function, or a comparison's symbol."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Typed:
        vector = _common(left, right)
        floating = isinstance(vector.dtype, types.Float)
        name = floats if floating else signed if vector.dtype.signed else unsigned
        if name is None:
            raise TypeError(f"{function.__name__} is not defined on {vector}")
        compares = not name[0].isalpha()

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (_spread(context, builder, *operand, vector) for operand in zip(args, (left, right), strict=True))
            if compares:
                integers = builder.icmp_signed if not floating and vector.dtype.signed else builder.icmp_unsigned
                return (builder.fcmp_ordered if floating else integers)(name, a, b)
            if name.startswith("llvm."):
                return _call(builder, name.removeprefix("llvm."), a.type, a, b)
            return getattr(builder, name)(a, b, flags=["contract"] if floating else [])

        return (Vector(types.boolean, vector.lanes) if compares else vector)(left, right), build

    @overload(function)
    def select(left: Any, right: Any) -> Any:
        if not (isinstance(left, Vector) or isinstance(right, Vector)):
            return None

        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation


def minimum(left: Vec, right: Vec) -> Vec:
    """Of integer lanes."""
    raise TypeError("this can be called only from jitted code")


# Unsigned sums and differences saturate.
_define(operator.add, "fadd", "add", "llvm.uadd.sat")
_define(operator.sub, "fsub", "sub", "llvm.usub.sat")
_define(operator.mul, "fmul", "mul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.lshift, None, "shl")
_define(operator.rshift, None, "ashr")
_define(minimum, None, "llvm.smin", "llvm.umin")
_define(operator.eq, "==", "==", "==")
_define(operator.lt, "<", "<", "<")
_define(operator.gt, ">", ">", ">")
