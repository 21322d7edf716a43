"""Decodes HPACK's Huffman strings (RFC 7541, 5.2) with zlib, several times as fast as Python can.

HPACK's code is canonical, as DEFLATE's are, so it can be declared in the header of a DEFLATE block. DEFLATE
stops at 15 bits, which takes in all of printable ASCII but the backslash. Every longer code begins with
15 ones, as padding does, and that is just where DEFLATE puts its end of block.
"""

import zlib

from hpack.huffman_constants import REQUEST_CODES_LENGTH
from hpack.huffman_table import decode_huffman

_BITS = bytes(bits if bits <= 15 else 0 for bits in REQUEST_CODES_LENGTH[:256])  # for each byte value
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))  # DEFLATE fills bytes from the right


def _header() -> bytes:
    """RFC 1951, 3.2.7, as a string of bits in the order that they are read. It ends on a whole byte."""
    bits = "0" + "10" + "0000000"  # an empty block, only for its length
    bits += "1" + "01" + "00000" + "10000" + "1111"  # the last block: 257 symbols, 2 distances, 19 lengths
    bits += "000" * 3 + "001" * 16  # no repeats, and each length from 0 to 15 written as its own four bits
    bits += "".join(f"{length:04b}" for length in (*_BITS, 15, 0, 0))
    return int(bits, 2).to_bytes(len(bits) // 8).translate(_MIRRORED)


_primed = zlib.decompressobj(-9)
_primed.decompress(_header())


def decode(coded: bytes) -> bytes:
    """Raises hpack.HPACKError."""
    text = _primed.copy().decompress(coded.translate(_MIRRORED) + b"\xff\xff")
    # Otherwise it met a long code or bad padding.
    return text if (sum(text.translate(_BITS)) + 7) >> 3 == len(coded) else decode_huffman(coded)
