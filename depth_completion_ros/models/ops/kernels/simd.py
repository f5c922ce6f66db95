"""A SIMD vector type of eight float32 lanes for Numba kernels.

Numba vectorizes only long loops, and a pixel has few channels. This type lowers to an LLVM vector, which
compiles to the SIMD instructions of any CPU. In arithmetic, scalars are broadcast to all lanes.
"""

# mypy: allow-untyped-defs

import inspect
import itertools
import operator
from functools import partial

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

LANE_COUNT = 8
_FLOAT32X8 = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT32X8, _INT16X8 = (ir.VectorType(ir.IntType(bits), LANE_COUNT) for bits in (32, 16))
_FLAGS = ["contract", "arcp"]
"""LLVM fast-math flags that allow fused multiply-add, and multiplication by a reciprocal."""


class Float32x8(types.Type):
    """The Numba type of a vector of eight float32 values."""


float32x8 = Float32x8("Float32x8")
register_model(Float32x8)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOAT32X8))


def get_buffer(x: Tensor) -> np.ndarray:
    """Return a 1-D view of the storage that `x` spans, for `load_vector` and `store_vector`.

    NumPy has no bfloat16, so its bits are passed as int16. They are the upper half of a float32's.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    x = x.detach().as_strided([span if x.numel() else 0], [1])
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def _emit_pointer(context, builder, array_type, array, index, value_type):
    start = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [index]), value_type.as_pointer())


def _emit_load(context, builder, array_type, array, index):
    if array_type.dtype == types.float32:
        return builder.load(_emit_pointer(context, builder, array_type, array, index, _FLOAT32X8), align=4)
    bits = builder.load(_emit_pointer(context, builder, array_type, array, index, _INT16X8), align=2)
    return builder.bitcast(builder.shl(builder.zext(bits, _INT32X8), _INT32X8(16)), _FLOAT32X8)


def _emit_store(context, builder, array_type, array, index, value):
    if array_type.dtype != types.float32:
        # Adding half a ULP rounds to nearest.
        bits = builder.add(builder.bitcast(value, _INT32X8), _INT32X8(0x8000))
        value = builder.trunc(builder.lshr(bits, _INT32X8(16)), _INT16X8)
    builder.store(value, _emit_pointer(context, builder, array_type, array, index, value.type), align=2)


def _unpack_operands(builder, array_types, arrays, strides, y, x):
    for i, array_type in enumerate(array_types):
        index = builder.add(builder.mul(y, builder.extract_value(strides, i)), x)
        yield array_type, builder.extract_value(arrays, i), index


@intrinsic
def load_vector(_, array, index):
    """Load eight elements of a `get_buffer` array. No function in this module checks bounds."""
    signature = float32x8(array, types.intp)
    return signature, lambda context, builder, _, values: _emit_load(context, builder, array, *values)


@intrinsic
def load_splat(_, array, index):
    """Load one element of a float32 array into every lane."""

    def codegen(context, builder, _, values):
        value = builder.load(_emit_pointer(context, builder, array, *values, ir.FloatType()))
        return _emit_splat(context, builder, value, types.float32)

    return float32x8(array, types.intp), codegen


@intrinsic
def store_vector(_, array, index, value):
    """Store `value` to eight elements of a `get_buffer` array."""
    signature = types.void(array, types.intp, float32x8)
    return signature, lambda context, builder, _, values: _emit_store(context, builder, array, *values)


@intrinsic
def load_vectors(_, arrays, strides, y, x):
    """Load a tuple with one vector per array, at row `y` and column `x`. `strides` are the row strides."""
    result = types.UniTuple(float32x8, len(arrays))

    def codegen(context, builder, _, values):
        operands = _unpack_operands(builder, arrays, *values)
        return context.make_tuple(builder, result, [_emit_load(context, builder, *x) for x in operands])

    return result(arrays, strides, types.intp, types.intp), codegen


@intrinsic
def store_vectors(_, arrays, strides, y, x, results):
    """Store one vector of `results` per array, at row `y` and column `x`."""

    def codegen(context, builder, _, values):
        for i, operand in enumerate(_unpack_operands(builder, arrays, *values[:4])):
            _emit_store(context, builder, *operand, builder.extract_value(values[4], i))

    return types.void(arrays, strides, types.intp, types.intp, results), codegen


@intrinsic
def sum_lanes(_, value):
    """Return the sum of the eight lanes."""

    def codegen(context, builder, _, values):
        return _emit_call(builder, "vector.reduce.fadd", ir.FloatType()(0), values[0], fastmath=["reassoc"])

    return types.float32(value), codegen


def _emit_splat(context, builder, value, value_type):
    if value_type == float32x8:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    vector = builder.insert_element(_FLOAT32X8(None), scalar, _INT32X8.element(0))
    return builder.shuffle_vector(vector, vector, _INT32X8(None))


def _emit_call(builder, name, *operands, fastmath=()):
    """Call the LLVM intrinsic `name`, which returns the type of its first operand."""
    function_type = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
    return builder.call(function, operands, fastmath=fastmath)


def _make_constant(value):
    return _FLOAT32X8([float(np.float32(value))] * LANE_COUNT)


def _emit_exp(builder, x):
    """Compute exp(x) for -80 to 80, with relative error 3e-7: a power of two times a Taylor series."""

    def emit_fma(a, b, c):
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    # Adding this constant rounds to an integer, which ends up in the low mantissa bits.
    rounding_bias = _make_constant(1.5 * 2**23)
    shifted = emit_fma(x, _make_constant(1 / np.log(2)), rounding_bias)
    remainder = emit_fma(builder.fsub(shifted, rounding_bias), _make_constant(-np.log(2)), x)
    series = _make_constant(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = emit_fma(series, remainder, _make_constant(1 / factorial))
    exponent = builder.shl(builder.bitcast(shifted, _INT32X8), _INT32X8(23))
    return builder.fmul(series, builder.bitcast(builder.add(exponent, _INT32X8(127 << 23)), _FLOAT32X8))


def _emit_select(builder, comparison, a, b):
    """Select `b` if `b comparison a` holds, and else `a`, which propagates a NaN in `a`."""
    return builder.select(builder.fcmp_ordered(comparison, b, a), b, a)


def _emit_addcmul(builder, total, a, b):
    return builder.fadd(total, builder.fmul(a, b, flags=_FLAGS), flags=_FLAGS)


def _register_operator(function, codegen):
    """Overload `function` with `codegen(builder, *vectors)`, for calls with at least one vector argument."""

    def infer_type(*operand_types):
        return float32x8 if float32x8 in operand_types else None

    def lower(context, builder, signature, arguments):
        pairs = zip(arguments, signature.args, strict=True)
        return codegen(builder, *(_emit_splat(context, builder, *pair) for pair in pairs))

    # Without a fixed signature, Numba would pack the arguments into one tuple.
    infer_type.pysig = signature = inspect.signature(partial(codegen, None))  # type: ignore[attr-defined]
    type_callable(function)(lambda _: infer_type)
    for operand_types in itertools.product([Float32x8, types.Number], repeat=len(signature.parameters)):
        if Float32x8 in operand_types:
            lower_builtin(function, *operand_types)(lower)


# With these overloads, the same function runs on tensors and inside kernels.
for _function, _codegen in {
    operator.add: lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS),
    operator.iadd: lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS),
    operator.sub: lambda builder, a, b: builder.fsub(a, b, flags=_FLAGS),
    operator.mul: lambda builder, a, b: builder.fmul(a, b, flags=_FLAGS),
    operator.truediv: lambda builder, a, b: builder.fdiv(a, b, flags=_FLAGS),
    abs: lambda builder, x: _emit_call(builder, "fabs", x),
    torch.sqrt: lambda builder, x: _emit_call(builder, "sqrt", x),
    torch.exp: _emit_exp,
    torch.reciprocal: lambda builder, x: builder.fdiv(_make_constant(1), x),
    torch.maximum: lambda builder, a, b: _emit_select(builder, ">", a, b),
    torch.clamp_min: lambda builder, a, b: _emit_select(builder, ">", a, b),
    torch.minimum: lambda builder, a, b: _emit_select(builder, "<", a, b),
    torch.clamp_max: lambda builder, a, b: _emit_select(builder, "<", a, b),
    torch.clamp: lambda builder, x, a, b: _emit_select(builder, "<", _emit_select(builder, ">", x, a), b),
    torch.addcmul: _emit_addcmul,
    torch.lerp: lambda builder, a, b, t: _emit_addcmul(builder, a, t, builder.fsub(b, a, flags=_FLAGS)),
}.items():
    _register_operator(_function, _codegen)
