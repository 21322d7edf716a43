"""Our HPACK decoder beside the hpack package's, on whole blocks and on damaged ones."""

import random

import hpack
import pytest
from hpack.huffman_table import decode_huffman
from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.connection.http.codec import huffman
from egress_proxy.connection.http.codec.header_decoder import MAX_BLOCK, Decoder
from egress_proxy.connection.http.codec.http2_framing import TABLE_SIZE
from egress_proxy.connection.http.codec.http2_heads import as_block, request_decoder
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.model.results import Refusal

code = hpack.Encoder().huffman_coder.encode


def attempt(decode, *arguments):
    try:
        return decode(*arguments)
    except (hpack.HPACKError, Refusal):
        return None


@given(st.binary(max_size=40) | st.text(st.characters(min_codepoint=32, max_codepoint=126)).map(str.encode))
def test_any_text_comes_back(text):
    assert huffman.decode(code(text)) == text


def test_printable_text_needs_no_python(monkeypatch):
    monkeypatch.delattr(huffman, "decode_huffman")
    text = bytes(range(32, 127)).replace(b"\\", b"")
    for end in range(len(text) + 1):
        assert huffman.decode(code(text[:end])) == text[:end]


def test_every_short_string_is_judged_as_hpack_judges_it():
    """So every kind of padding, after a code of every length."""
    for number in range(1 << 16):
        for coded in (number.to_bytes(2), number.to_bytes(2) + b"\xff"):
            assert attempt(huffman.decode, coded) == attempt(decode_huffman, coded), coded


@pytest.mark.parametrize("repeats", [1, 2, 3, 64, 65, 129, 130, 131, 500])
def test_the_table_is_right_after_a_block_has_repeated(repeats):
    ours, theirs = Decoder(as_block), hpack.Decoder()
    for block in [b"\x40\1a\1b", *[b"\x40\0\0\x40\1c\0"] * repeats]:
        assert [field[:2] for field in ours.decode(block).fields] == theirs.decode(block, True)
    for index in range(62, 200):
        block = bytes([128 | index] if index < 127 else [255, index - 127])
        got = attempt(ours.decode, block)
        assert (got and [got.fields[0][:2]]) == attempt(theirs.decode, block, True)


def test_a_long_name_is_not_copied_without_end():
    made = []
    block = hpack.Encoder().encode([(b"n" * 4000, b"")]) + b"\x7e\0" * 4000
    with pytest.raises(Refusal, match="larger than"):
        Decoder(as_block, lambda field: made.append(field) or field).decode(block)
    assert len(made) == MAX_BLOCK // 4000


@pytest.mark.parametrize("part", [b"\x82", b"\1\0", b"\x20"], ids=["index", "literal", "resize"])
def test_a_block_of_countless_parts_is_refused(part):
    with pytest.raises(Refusal, match="larger than"):
        Decoder(as_block).decode(part * (MAX_BLOCK // 2))


def test_a_short_block_of_many_fields_is_not_remembered():
    decoder, block = request_decoder(), b"\x82" + b"\1\0" * 900
    assert [decoder.decode(block).encoded for _ in range(3)] == [b"\x82"] * 3
    assert decoder.held < len(block)


def test_a_repeated_block_is_read_against_the_table_as_it_now_is():
    chance, encoder, decoder = random.Random(0), hpack.Encoder(), Decoder(as_block)
    one, two = [(b"x-a", b"1")], [(b"x-a", b"2")]
    for _ in range(2000):
        if chance.random() < 0.05:
            encoder.header_table_size = chance.choice([40, 80])
        fields = chance.choice([one, one, one, two, one + two])
        assert [field[:2] for field in decoder.decode(encoder.encode(fields)).fields] == fields


def some_fields(chance):
    names = [b":path", b"cookie", b"www-authenticate", *(b"x-%d" % n for n in range(90))]
    values = [b"", b"/", b"a\\b", b"\xfe", b"v" * 127, b"w" * 300, b"%d" % chance.randrange(9)]
    kinds = [tuple, tuple, lambda pair: hpack.NeverIndexedHeaderTuple(*pair)]
    count = chance.choice([0, 1, 2, 3, 40])
    return [
        chance.choice(kinds)((chance.choice(names[: 4 + 3 * count]), chance.choice(values)))
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_blocks_are_read_as_hpack_reads_them_and_written_to_mean_the_same(seed):
    chance, whole, refused = random.Random(seed), 0, 0
    for _ in range(100):
        encoder, theirs, ours = hpack.Encoder(), hpack.Decoder(MAX_HEAD), Decoder(as_block)
        theirs.max_allowed_table_size, sent = TABLE_SIZE, []
        for _ in range(20):
            if chance.random() < 0.1:
                encoder.header_table_size = chance.choice([0, 100, 1000, 4096])
            block = bytearray(encoder.encode(some_fields(chance), huffman=chance.random() < 0.5))
            if block and chance.random() < 0.15:
                block[chance.randrange(len(block))] = chance.randrange(256)
                del block[chance.randrange(2 * len(block)) :]
            sent.append(chance.choice(sent) if sent and chance.random() < 0.2 else bytes(block))
            wanted, got = attempt(theirs.decode, sent[-1], True), attempt(ours.decode, sent[-1])
            if wanted is None:
                assert got is None, sent
                refused += 1
                break
            assert [field[:2] for field in got.fields] == wanted, sent
            again = hpack.Decoder(MAX_HEAD).decode(got.encoded, True)
            assert [(each, each.indexable) for each in again] == [(each, each.indexable) for each in wanted]
            whole += 1
    assert whole > 200
    assert refused > 50
