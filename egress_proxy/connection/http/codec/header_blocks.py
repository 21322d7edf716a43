"""One direction's header blocks, with the results remembered: gRPC's and many responses repeat."""

from collections.abc import Callable

from msgspec import Struct

from egress_proxy.connection.http.codec.header_decoder import Decoder
from egress_proxy.connection.http.codec.header_fields import Field
from egress_proxy.connection.http.codec.http2_heads import Block

REMEMBERED, LARGEST = 16, 2048  # blocks, and the size of each


class _Result(Struct, gc=False):
    block: Block
    added: list[Field]
    version: int | None  # of the table that it holds for; None for any


class Blocks:
    __slots__ = ("_parse", "_results", "decoder")

    def __init__(self, decoder: Decoder, parse: Callable[[list[Field]], Block]) -> None:
        self.decoder, self._parse = decoder, parse
        self._results: dict[bytes, _Result] = {}

    @property
    def held(self) -> int:
        return self.decoder.held + 3 * sum(each.block.size for each in self._results.values())

    def decode(self, block: bytes) -> Block:
        decoder, known = self.decoder, self._results.get(block)
        version = decoder.version
        if known and known.version in (None, version):
            if known.added:
                decoder.add_again(known.added)
            return known.block
        result = self._parse(decoder.decode(block))
        if not decoder.novel and result.size + len(block) <= LARGEST:
            if len(self._results) >= REMEMBERED:
                self._results.clear()
            self._results[block] = _Result(result, decoder.added, version if decoder.consulted else None)
        return result
