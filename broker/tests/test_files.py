import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pytest
from xopen import zstd

from memtrade_broker.files.cells import Calendar
from memtrade_broker.files.sources import open_sources
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput

NOON = 1_741_867_200  # 13 March 2025.


def texts(path):
    return {it.name.rsplit("/", 1)[-1]: "".join(it.blocks()) for it in open_sources(path)}


def columns(text):
    """The first column's text and the second's numbers, and the table."""
    table = Table("t", [text.replace("\r", "")])
    [part] = table.parts([0])
    return part[0].tolist(), table.numbers(part[1]).tolist(), table


class TestSources:
    @pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd])
    def test_compression_is_told_from_the_content(self, tmp_path, module):
        (tmp_path / "a.csv").write_bytes(module.compress(b"1,2\n"))
        assert texts(tmp_path) == {"a.csv": "1,2\n"}

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    def test_encodings_and_line_ends(self, tmp_path, encoding):
        (tmp_path / "a").write_bytes("hôte,1\r\nb,2\r\n".encode(encoding))
        assert texts(tmp_path) == {"a": "hôte,1\nb,2\n"}

    def test_archives_nest_and_litter_is_left_out(self, tmp_path):
        inner = io.BytesIO()
        with zipfile.ZipFile(inner, "w") as archive:
            for name in ("vm10", "vm2", "README.md", "__MACOSX/vm2", ".DS_Store"):
                archive.writestr(name, name)
        (tmp_path / "inner.zip").write_bytes(inner.getvalue())
        with tarfile.open(tmp_path / "outer.tgz", "w:gz") as archive:
            archive.add(tmp_path / "inner.zip", "./inner.zip")
        assert list(texts(tmp_path / "outer.tgz").values()) == ["vm2", "vm10"]

    def test_a_spreadsheet_is_refused_by_its_reader_and_does_not_end_the_walk(self, tmp_path):
        with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
            archive.writestr("[Content_Types].xml", "<Types/>")
        (tmp_path / "b.csv").write_text("1,2\n")
        sources = open_sources(tmp_path)
        with pytest.raises(InvalidInput, match="save it as CSV"):
            next(next(sources).blocks())
        assert ["".join(it.blocks()) for it in sources] == ["1,2\n"]

    def test_progress_ends_at_the_total(self, tmp_path):
        for name in "ab":
            (tmp_path / name).write_text("12345")
        seen = []
        list(open_sources(tmp_path, lambda *it: seen.append(it)))
        assert seen == [(5, 10), (10, 10)]

    @pytest.mark.parametrize(
        ("content", "complaint"),
        [
            (gzip.compress(b"1,2\n" * 99)[:-9], "cut short"),
            (b"\xd0\xcf\x11\xe0 sheet", "save it as CSV"),
            (bytes(range(256)), "not text"),
        ],
        ids=["truncated", "spreadsheet", "binary"],
    )
    def test_unreadable_files_are_explained(self, tmp_path, content, complaint):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(InvalidInput, match=complaint):
            texts(tmp_path)

    def test_a_missing_file_and_an_empty_folder_are_explained(self, tmp_path):
        with pytest.raises(InvalidInput, match="No such file"):
            texts(tmp_path / "absent")
        with pytest.raises(InvalidInput, match="no data files"):
            texts(tmp_path)


class TestTables:
    @pytest.mark.parametrize(
        "text",
        [
            "host,used\na,1.5\nb,1200\n",
            "HOST;Used\r\na;1,5\r\nb;1.200\r\n",
            'host,used\na,1.5\nb,"1,200"\n',
            "host\tused\na\t1,5\nb\t1 200\n",
            "host,\tused\na,\t1.5\nb,\t1200\n",
            "host   used\na   1.5\nb   1200\n",
            "Fleet report\n\nhost,used\n\na,1.5\n,\nhost,used\nb,1200\n",
            "sep=;\n# exported today\nhost;used\na;1.5 GiB\nb;1.2e3 GiB\n",
            "```\nhost|used\n---|---\na|1.5\nb|1200\n```\n",
        ],
    )
    def test_spellings_of_one_table(self, text):
        assert columns(text)[:2] == (["a", "b"], [1.5, 1200])

    def test_a_row_that_opens_with_a_spreadsheet_error_is_no_comment(self):
        assert columns("a,b\n1,2\n#DIV/0!,3\n4,5\n")[1] == [2, 3, 5]

    @pytest.mark.parametrize(
        ("text", "header", "rows"),
        [
            ("host,used,total\na,timeout,timeout\nb,1,2\n", ["host", "used", "total"], 2),
            ("host,used\na,n/a\nb,1\n", ["host", "used"], 2),
            ("a,n/a\nb,1\nc,2\n", ["", ""], 3),
            ("Time,na,eu\n0,1,2\n", ["Time", "na", "eu"], 1),
            ("Time,101,102\n0,1,2\n", ["Time", "101", "102"], 1),
        ],
    )
    def test_a_header_is_told_from_a_first_row(self, text, header, rows):
        table = Table("t", [text])
        assert (table.header, len(table.sample)) == (header, rows)

    def test_rows_with_shifted_cells_are_counted(self):
        _, numbers, table = columns("a,b\n0,1,2,3\n1,2\n3,4,5\n6,7\n8,9\n")
        assert (numbers, table.overlong_rows) == ([2, 7, 9], 2)

    def test_a_comma_that_nothing_explains_is_refused(self):
        with pytest.raises(InvalidInput, match="decimals or thousands"):
            columns("host;used\na;1,200\nb;2,400\n")


class TestTimes:
    @pytest.mark.parametrize(
        "cell",
        [
            "2025-03-13T12:00:00Z",
            "2025-03-13 13:00:00+01:00",
            "2025/03/13 12:00",
            "13.03.2025 12:00:00",
            "3/13/25 12:00 PM",
            "Thu, 13 Mar 2025 07:00:00 EST",
            "March 13th, 2025 at 12:00",
            "20250313120000",
            "1741867200",
            "1741867200000",
            "1741867200000000000",
            "45729.5",
        ],
    )
    def test_spellings_of_one_moment(self, cell):
        np.testing.assert_equal(Calendar().seconds([cell, ""]), [NOON, np.nan])

    @pytest.mark.parametrize("cell", ["12:00", "March 13 12:00", "Total", "2025-13-45"])
    def test_a_time_needs_a_whole_date(self, cell):
        np.testing.assert_equal(Calendar().seconds(["2025-03-13 12:00", cell]), [NOON, np.nan])

    def test_one_date_settles_the_order_of_the_others(self):
        found = Calendar().seconds(["12/03/2025 12:00", "13/03/2025 12:00"])
        assert found.tolist() == [NOON - 86_400, NOON]

    def test_an_order_stays_open_until_it_is_given(self):
        (calendar := Calendar()).seconds(["12/03/2025 12:00"])
        assert (calendar.day_first, calendar.open_date) == (None, "12/03/2025")
        assert Calendar(day_first=True).seconds(["12/03/2025 12:00"]).tolist() == [NOON - 86_400]

    def test_dates_in_both_orders_are_refused(self):
        with pytest.raises(InvalidInput, match="03/13/2025"):
            Calendar().seconds(["13/03/2025", "03/13/2025"])
