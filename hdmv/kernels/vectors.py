"""Vector registers as values in a kernel, for loops that the compiler cannot block by itself.

A vector holds as many values of an array's type as the processor's widest register. Offsets count
the values of a C-contiguous array, and nothing checks them.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

#: Narrower registers than 32 bytes are used in pairs.
VECTOR_BYTES = 64 if "+avx512f" in get_host_cpu_features() else 32
_INDEX = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"vector({dtype}, {self.lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INDEX(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INDEX, lanes)(None))


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """Give a vector of zeros of an array's type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Vector(like.dtype)(like), generate


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Give the vector that starts at an offset."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        address = builder.bitcast(_address(context, builder, array, *arguments), pointer)
        return builder.load(address, align=1)

    return _Vector(array.dtype)(array, types.intp), generate


@intrinsic
def add_multiple(_: Any, total: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Give ``total`` plus ``vector`` times the value at an offset."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_address(context, builder, array, *arguments[1:3]))
        product = builder.fmul(
            _repeated(builder, value, total.lanes), arguments[3], flags=["contract"]
        )
        return builder.fadd(arguments[0], product, flags=["contract"])

    return total(total, array, types.intp, vector), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, gap: Any, vectors: Any, adding: Any) -> Any:
    """Write a tuple of vectors in order, ``gap`` apart, or add them to what is there."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments[:2])
        for vector in cgutils.unpack_tuple(builder, arguments[3]):
            place = builder.bitcast(address, vector.type.as_pointer())
            total = builder.fadd(builder.load(place, align=1), vector)
            builder.store(builder.select(arguments[4], total, vector), place, align=1)
            address = builder.gep(address, [arguments[2]])

    return types.void(array, types.intp, types.intp, vectors, types.boolean), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring the value at an offset into the cache. It may be past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments)
        operands = [builder.bitcast(address, cgutils.voidptr_t), _INDEX(0), _INDEX(3), _INDEX(1)]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, operands)

    return types.void(array, types.intp), generate
