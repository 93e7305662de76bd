"""Machine instructions that Numba has no spelling for: unaligned loads and stores, `memcpy`, and vectors.

Each takes a contiguous uint8 array and a position in it. With `NUMBA_BOUNDSCHECK=1` they check bounds as indexing does.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, kind: Any, buffer: Any, at: Any, size: Any) -> Any:
    array = context.make_array(kind)(context, builder, buffer)
    if context.enable_boundscheck:
        for position in (at, builder.add(at, size)):
            cgutils.do_boundscheck(context, builder, position, builder.add(array.nitems, _I64(1)))
    return builder.gep(array.data, [at])


def _load_and_store(size: int) -> tuple[Any, Any]:
    """Functions that read and write a little-endian integer of `size` bytes. Fewer than 8 are read as unsigned."""
    word = ir.IntType(8 * size)

    def pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature.args[0], arguments[0], arguments[1], _I64(size))
        return builder.bitcast(address, word.as_pointer())

    def load(_: Any, buffer: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.zext(builder.load(pointer(context, builder, signature, arguments), align=1), _I64)

        return types.int64(buffer, types.int64), emit

    def store(_: Any, buffer: Any, at: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.store(builder.trunc(arguments[2], word), pointer(context, builder, signature, arguments), align=1)

        return types.void(buffer, types.int64, types.int64), emit

    return intrinsic(load), intrinsic(store)


load8, store8 = _load_and_store(1)
load32, store32 = _load_and_store(4)
load64, store64 = _load_and_store(8)


def _copy(_: Any, target: Any, at: Any, source: Any, start: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, at, out_of, start, size = arguments
        to = _address(context, builder, target, into, at, size)
        cgutils.raw_memcpy(builder, to, _address(context, builder, source, out_of, start, size), size, 1)

    return types.void(target, types.int64, source, types.int64, types.int64), emit


copy = intrinsic(_copy)  # target[at : at + size] = source[start : start + size]


def _prefetch(_: Any, buffer: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, buffer, arguments[0], arguments[1], _I64(0))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(buffer, types.int64), emit


prefetch = intrinsic(_prefetch)  # start to bring `buffer[at]` into the processor's cache


def _unpack_four(_: Any, source: Any, at: Any, width: Any, target: Any, to: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out_of, at, width, into, to = arguments
        lanes, wide = ir.VectorType(_I32, 4), ir.VectorType(_I64, 4)
        words, values = lanes(None), lanes(None)
        for lane in range(4):
            address = _address(context, builder, source, out_of, at, _I64(4))
            word = builder.load(builder.bitcast(address, _I32.as_pointer()), align=1)
            words, at = builder.insert_element(words, word, _I32(lane)), builder.add(at, width)
        for byte in range(4):
            inside = builder.icmp_signed(">", width, _I64(byte))
            bits = builder.select(inside, lanes([0x7F << 7 * byte] * 4), lanes(None))
            values = builder.or_(values, builder.and_(builder.lshr(words, lanes([byte] * 4)), bits))
        address = _address(context, builder, target, into, to, _I64(32))
        builder.store(builder.zext(values, wide), builder.bitcast(address, wide.as_pointer()), align=1)

    return types.void(source, types.int64, types.int64, target, types.int64), emit


unpack_four = intrinsic(_unpack_four)  # four varints of `width` bytes each, 4 at most, to four int64s
