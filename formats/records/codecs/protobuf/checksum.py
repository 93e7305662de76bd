"""TFRecord's checksum, inside a kernel. A library's CRC32C would cost a Python call for each record."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrmill.formats.core.columns.arrays import Bytes
from ctrmill.formats.core.compute.intrinsics import load8, load64
from ctrmill.formats.core.compute.kernels import inlined

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_ALL = 0xFFFFFFFF

# By processor feature, then by bytes a step: the instruction, and the types of its checksum and of its data.
_INSTRUCTIONS = {
    "+sse4.2": {1: ("llvm.x86.sse42.crc32.32.8", _I32, _I8), 8: ("llvm.x86.sse42.crc32.64.64", _I64, _I64)},
    "+crc": {1: ("llvm.aarch64.crc32cb", _I32, _I32), 8: ("llvm.aarch64.crc32cx", _I32, _I64)},
}


def _table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ _POLYNOMIAL * (crc & 1)
    return crc


def _by_table(builder: Any, crc: Any, word: Any, size: int) -> Any:
    """For processors with no CRC32C instruction."""
    entries = ir.ArrayType(_I64, 256)([_table_entry(byte) for byte in range(256)])
    table = cgutils.global_constant(builder, "crc32c_table", entries)
    for index in range(size):
        byte = builder.and_(builder.xor(crc, builder.lshr(word, _I64(8 * index))), _I64(0xFF))
        crc = builder.xor(builder.lshr(crc, _I64(8)), builder.load(builder.gep(table, [_I64(0), byte])))
    return crc


def _step(size: int) -> Any:
    """A function that extends a CRC32C by the `size` low bytes of a word."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        crc, word = arguments
        for feature in context.codegen().magic_tuple()[2].split(","):
            if feature in _INSTRUCTIONS:
                name, state, data = _INSTRUCTIONS[feature][size]
                function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(state, [state, data]), name)
                return builder.zext(
                    builder.call(function, [builder.trunc(crc, state), builder.trunc(word, data)]), _I64
                )
        return _by_table(builder, crc, word, size)

    return intrinsic(lambda _, crc, word: (types.int64(types.int64, types.int64), emit))


_add_byte, _add_word = _step(1), _step(8)


@inlined
def checksum(buffer: Bytes, at: int, end: int) -> int:
    """The CRC32C of `buffer[at:end]`, rotated and offset as TFRecord stores it."""
    crc = _ALL
    while at + 8 <= end:
        crc = _add_word(crc, load64(buffer, at))
        at += 8
    while at < end:
        crc = _add_byte(crc, load8(buffer, at))
        at += 1
    crc ^= _ALL
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL
