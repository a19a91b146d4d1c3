"""Explicit vectors for numba kernels, where the auto-vectoriser cannot see the parallelism.

A vector is 32 bytes of one dtype: 8 float32 or int32, 16 uint16, or 32 uint8. It lowers to LLVM's portable vector
type, and so to AVX2, SSE or NEON. Arithmetic and comparisons work lane by lane, and a scalar operand takes the
vector's dtype. Arrays are C-contiguous, offsets are flat, and bounds are not checked.
Everything here can be called only from jitted code.

An `@intrinsic` runs while numba compiles its caller. It gets a typing context, which is `_` here, and the *types* of
the arguments. It returns the call's signature, and a `build` function that gets their LLVM values and emits the code.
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
_COMPARISONS = ("==", "<", ">")


class Vector(types.Type):
    """The numba type of a vector. By default it has as many lanes as fit 32 bytes."""

    def __init__(self, dtype: Any, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or 256 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells numba to represent a `Vector` by LLVM's vector type."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Emit a vector of the chosen lanes of two others. The second one's lanes are numbered on from the first's."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(chosen)), chosen))


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Emit a vector of that type with a scalar in every lane. A value that is a vector already is left as it is."""
    if isinstance(value_type, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    in_first_lane = builder.insert_element(empty, context.cast(builder, value, value_type, vector.dtype), _INDEX(0))
    return shuffle(builder, in_first_lane, empty, [0] * vector.lanes)


def _common_vector(*operand_types: Any) -> Vector:
    """Return the one vector type among some operands' types, of which the others are scalars."""
    vectors = {operand for operand in operand_types if isinstance(operand, Vector)}
    if len(vectors) != 1:
        raise TypeError(f"expected vectors of one dtype, got {operand_types}")
    return vectors.pop()


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int | None = None) -> Any:
    """Emit a pointer to the vector that starts at a flat offset in an array."""
    if array_type.layout != "C":
        raise TypeError("vectors are loaded from C-contiguous arrays only")
    data = context.make_array(array_type)(context, builder, array).data
    pointer_type = context.get_value_type(Vector(array_type.dtype, lanes)).as_pointer()
    return builder.bitcast(builder.gep(data, [offset]), pointer_type)


def _call(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    """Emit a call of one of LLVM's own functions, such as "sqrt", in its form for the first operand's vector type."""
    vector_type = operands[0].type
    full_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), operands)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Typed:
    """Return the vector that starts at a flat offset in an array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=1)

    return Vector(array.dtype)(array, types.intp), build


@intrinsic
def load_doubles(_: Any, array: Any, offset: Any) -> Typed:
    """Load eight float64 from a flat offset: twice a vector's usual size, to match the lanes of a float32 vector."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], LANES), align=1)

    return Vector(array.dtype, LANES)(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Typed:
    """Write a vector into an array, from a flat offset on."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector.lanes), align=1)

    return types.void(array, types.intp, Vector(array.dtype, vector.lanes)), build


@intrinsic
def splat(_: Any, scalar: Any) -> Typed:
    """Return a vector with one scalar in every lane."""
    vector = Vector(scalar)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[0], scalar, vector)

    return vector(scalar), build


@intrinsic
def lane_numbers(_: Any) -> Typed:
    """Return the int32 vector 0, 1, ... 7."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))

    return Vector(types.int32)(), build


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Typed:
    """Choose lane by lane, as `np.where` does. One of the two choices may be a scalar."""
    vector = _common_vector(if_true, if_false)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        true_lanes = _broadcast(context, builder, args[1], if_true, vector)
        false_lanes = _broadcast(context, builder, args[2], if_false, vector)
        return builder.select(args[0], true_lanes, false_lanes)

    return vector(mask, if_true, if_false), build


@intrinsic
def count(_: Any, mask: Any) -> Typed:
    """Return how many lanes of a comparison's result are true."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.ctpop(builder.zext(bits, context.get_value_type(types.intp)))

    return types.intp(mask), build


@intrinsic
def total(_: Any, vector: Any) -> Typed:
    """Return the sum of eight float32 lanes, added in an order that is the same on every processor."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for distance in (4, 2, 1):
            sums = builder.fadd(sums, shuffle(builder, sums, sums, (lane ^ distance for lane in range(LANES))))
        return builder.extract_element(sums, _INDEX(0))

    return vector.dtype(vector), build


@intrinsic
def sums_before(_: Any, vector: Any) -> Typed:
    """Return the exclusive prefix sum of eight float32 lanes: each lane gets the sum of those below it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)

        def shifted(values: Any, distance: int) -> Any:
            """Move the lanes up by a distance, and fill in zeros."""
            return shuffle(builder, zeros, values, range(LANES - distance, 2 * LANES - distance))

        sums = builder.fadd(shifted(args[0], 1), shifted(args[0], 2))
        for distance in (2, 4):
            sums = builder.fadd(sums, shifted(sums, distance))
        return sums

    return vector(vector), build


@intrinsic
def square_root(_: Any, vector: Any) -> Typed:
    """Return the square root of each float lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", args[0].type, args[0])

    return vector(vector), build


@intrinsic
def transpose(
    _: Any, source: Any, offset: Any, stride: Any, target: Any, target_offset: Any, target_stride: Any
) -> Typed:
    """Copy a square of one array into another, transposed. Its rows are vectors that lie a stride apart."""
    lanes = Vector(source.dtype).lanes

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_addresses(array_type: Any, array: Any, start: Any, step: Any) -> list[Any]:
            """Emit a pointer to each row of a square."""
            offsets = (builder.add(start, builder.mul(step, step.type(row))) for row in range(lanes))
            return [_address(context, builder, array_type, array, row_offset) for row_offset in offsets]

        rows = [builder.load(address, align=1) for address in row_addresses(source, *args[:3])]
        for column, address in zip(_transposed(builder, rows), row_addresses(target, *args[3:]), strict=True):
            builder.store(column, address, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), build


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit the columns of a square of vectors.

    Processors shuffle fastest within each half of a register. So each quarter of the square is transposed in place,
    and only the last step moves halves.
    """
    lanes = len(rows)
    half = lanes // 2
    upper = _halves_transposed(builder, rows[:half])
    lower = _halves_transposed(builder, rows[half:])
    columns = []
    for start in (0, half):  # the left quarters, and then the right ones
        chosen = [*range(start, start + half), *range(lanes + start, lanes + start + half)]
        columns += [shuffle(builder, top, bottom, chosen) for top, bottom in zip(upper, lower, strict=True)]
    return columns


def _halves_transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit n vectors of 2n lanes with their left and their right square each transposed, by log2(n) interleavings."""
    count = len(rows)
    # For each of two shuffles, the lanes that interleave the low or the high part of each half of two vectors.
    interleavings = []
    for start in (0, count // 2):
        part = [*range(start, start + count // 2), *range(count + start, count + start + count // 2)]
        interleavings.append([lane for first in part for lane in (first, 2 * count + first)])
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(rows[: count // 2], rows[count // 2 :], strict=True))
        rows = [shuffle(builder, first, second, lanes) for first, second in pairs for lanes in interleavings]
    return rows


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Typed:
    """Convert each lane's value: a float32 to an integer, dropping its fraction; or an int32 or float64 to float32."""
    result = Vector(dtype.instance_type, vector.lanes)
    if vector.dtype == types.float64:
        instruction = "fptrunc"
    elif vector.dtype == types.float32:
        instruction = "fptoui" if result.dtype == types.uint8 else "fptosi"
    else:
        instruction = "sitofp"

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Typed:
    """Return a vector's bits as another dtype, as `ndarray.view` does."""
    result = Vector(dtype.instance_type)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def average(_: Any, first: Any, second: Any) -> Typed:
    """Return the mean of two vectors of bytes, rounded up: (first + second + 1) >> 1, without overflow."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(ir.IntType(16), first.lanes)
        one = ir.Constant(wide, [1] * first.lanes)
        sums = builder.add(builder.add(builder.zext(args[0], wide), builder.zext(args[1], wide)), one)
        return builder.trunc(builder.lshr(sums, one), args[0].type)

    return first(first, first), build


@intrinsic
def byte_distance(_: Any, first: Any, first_offset: Any, second: Any, second_offset: Any) -> Typed:
    """Return the sum of absolute differences between 128 bytes of one array and of another, from flat offsets."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.VectorType(_INDEX, 128)
        first_bytes = builder.load(_address(context, builder, first, args[0], args[1], 128), align=1)
        second_bytes = builder.load(_address(context, builder, second, args[2], args[3], 128), align=1)
        differences = builder.sub(builder.zext(first_bytes, wide), builder.zext(second_bytes, wide))
        return _call(builder, "vector.reduce.add", _INDEX, _call(builder, "abs", wide, differences, cgutils.false_bit))

    return types.int32(first, types.intp, second, types.intp), build


def _lanewise(builder: Any, operation: str, dtype: Any, left: Any, right: Any) -> Any:
    """Emit an operation on two vectors: a comparison's symbol, an "llvm." function, or an instruction's name."""
    is_float = isinstance(dtype, types.Float)
    if operation in _COMPARISONS:
        if is_float:
            return builder.fcmp_ordered(operation, left, right)
        compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return compare(operation, left, right)
    if operation.startswith("llvm."):
        return _call(builder, operation.removeprefix("llvm."), left.type, left, right)
    return getattr(builder, operation)(
        left, right, flags=["contract"] if is_float else []
    )  # products and sums may fuse


def _define(function: Any, floats: str | None, signed: str | None, unsigned: str | None = None) -> None:
    """Make a binary operator work on vectors in jitted code, by naming its `_lanewise` operation for each dtype."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Typed:
        """Apply the operator to two vectors, or to a vector and a scalar."""
        vector = _common_vector(left, right)
        if isinstance(vector.dtype, types.Float):
            operation = floats
        elif vector.dtype.signed:
            operation = signed
        else:
            operation = unsigned
        if operation is None:
            raise TypeError(f"{function.__name__} is not defined on {vector}")

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            left_lanes = _broadcast(context, builder, args[0], left, vector)
            right_lanes = _broadcast(context, builder, args[1], right, vector)
            return _lanewise(builder, operation, vector.dtype, left_lanes, right_lanes)

        result = Vector(types.boolean, vector.lanes) if operation in _COMPARISONS else vector
        return result(left, right), build

    @overload(function)
    def for_vectors(left: Any, right: Any) -> Any:
        """Offer numba `apply` as the operator, if the type of either operand is a vector."""
        if not (isinstance(left, Vector) or isinstance(right, Vector)):
            return None

        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation


def minimum(left: Vec, right: Vec) -> Vec:
    """Return the lesser integer in each lane. This is only the name: `_define` below gives it its meaning."""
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
