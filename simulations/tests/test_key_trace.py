import bz2
import gzip
import lzma
import shutil
import struct

import pytest
from xopen import zstd

from memtrade_protocol.errors import InvalidInput
from memtrade_sim.key_trace import open_key_trace


@pytest.fixture
def read(tmp_path):
    def read(content, key_column=None):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_key_trace(path, key_column) as trace:
            return trace.format, list(trace.keys)

    return read


def binary(keys):
    return struct.pack(f">{len(keys)}I", *keys)


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress]
)
def test_compression_is_told_from_the_content(read, compress):
    keys = range(40_000)
    assert read(compress(binary(keys))) == ("cache2k", [str(key) for key in keys])


@pytest.mark.parametrize("first", [0xFFFE0001, 0xFEFF0001, 0xEFBBBF01, 0x61626364])
def test_a_binary_key_is_not_taken_for_the_start_of_text(read, first):
    keys = [first, *range(100)]
    assert read(binary(keys)) == ("cache2k", [str(key) for key in keys])


def test_an_arc_line_is_a_run_of_blocks(read):
    assert read("10 3 0 0\n7 1 0 1\n") == ("arc", ["10", "11", "12", "7"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_of_keys_is_read_however_it_was_saved(read, encoding, newline):
    lines = ["# exported keys", "café", "", "red shoes ", '"café"', "a,b", "#tag", "key"]
    keys = ["café", "red shoes", "café", "a,b", "#tag", "key"]
    assert read(newline.join(lines).encode(encoding)) == ("lines", keys)


@pytest.mark.parametrize(
    "table",
    [
        "time,key\n1,a\n2,b\n",
        "key\na\nb\n",
        "sep=;\nTime; Cache Key \n1,5; a\n2,5; b\n;\n",
        'Requests, by time\n\n"time"\t"KEY"\n"1"\t"a"\n"2"\t"b"\n',
        "time|obj_id\n1|a\n\ufefftime|obj_id\n2|b\n",
        'note,key\n"one,\ntwo",a\nthree,b\n',
        "time key size\n1  a 10\n2  b 10\n",
    ],
)
def test_the_key_column_is_found(read, table):
    assert read(table) == ("csv", ["a", "b"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("```\ntime,key\n1,1\n2\n3,2\n```\n", "without a key in column 2"),
        ("key,op_count\n1,1\n9,many\n2,1\n", "without a whole number for op_count"),
        ("1 1 0 0\n2 1 0 0\n3 1\n", "without four numbers"),
    ],
)
def test_a_bad_row_is_dropped_and_counted(tmp_path, text, reason):
    (tmp_path / "trace").write_text(text)
    with open_key_trace(tmp_path / "trace") as trace:
        assert (list(trace.keys), trace.dropped) == (["1", "2"], {reason: 1})


@pytest.mark.parametrize("packing", [None, "zip"])
def test_the_files_of_a_folder_or_archive_are_one_trace(tmp_path, packing):
    (path := tmp_path / "parts").mkdir()
    for name, text in {"10.csv": "key\nc\n", "9.csv": "key\na\nb\n", "README": "Keys"}.items():
        (path / name).write_text(text)
    if packing:
        path = shutil.make_archive(tmp_path / "packed", packing, path)
    with open_key_trace(path) as trace:
        assert (list(trace.keys), len(trace.files)) == (["a", "b", "c"], 2)


def test_parts_in_two_formats_are_refused(tmp_path):
    (tmp_path / "a").write_text("key\na\n")
    (tmp_path / "b").write_bytes(binary(range(9)))
    with pytest.raises(InvalidInput, match="differ in format"), open_key_trace(tmp_path) as trace:
        list(trace.keys)


def test_a_row_with_an_op_count_is_that_many_requests(read):
    assert read("key,op_count\na,2\nb,1\n")[1] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("table", "key_column", "keys"),
    [
        ("at,url\n1,a\n2,b\n", "URL", ["a", "b"]),
        ("at,url\n1,a\n2,b\n", "2", ["a", "b"]),
        ("1 a 10\n2 b 10\n", "2", ["a", "b"]),
        ("1,a\n2,b\n", "0", ["1,a", "2,b"]),
    ],
)
def test_a_table_without_a_key_header_needs_the_column_named(read, table, key_column, keys):
    with pytest.raises(InvalidInput, match="--key-column"):
        read(table)
    assert read(table, key_column)[1] == keys


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        pytest.param("", "no keys", id="empty"),
        pytest.param("time,key\n", "no keys", id="only a header"),
        pytest.param("time,key\n1,\n2,\n", "2 rows without a key in column 2", id="no key"),
        pytest.param(binary([1, 2])[:-1], "cut short", id="cut binary"),
        pytest.param(lzma.compress(binary(range(99_999)))[:-99], "cut short", id="cut xz"),
        pytest.param(b"\x1f\x8b\x08" + bytes(range(99)), "damaged", id="bad gzip"),
        pytest.param(b"\xd0\xcf\x11\xe0" + bytes(60), "save it as CSV", id="spreadsheet"),
        pytest.param("k" * 100_000, "a line too long", id="one endless line"),
    ],
)
def test_a_faulty_trace_is_refused_with_its_cause(read, content, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        read(content)
