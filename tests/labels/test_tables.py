import pytest

from lungdet.errors import LungdetError
from lungdet.labels.tables.reading import read_table

CLEAN = "seriesuid,coordX,probability\nZoë,-12.5,0.25\n007,1.234,1e-3\n"


def read(tmp_path, content):
    path = tmp_path / "rows.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, ["seriesuid", "coordX"], optional=["probability", "label"], aliases={"coordX": ["x"]})
    assert "label" not in table
    return table.text("seriesuid"), table.numbers("coordX").tolist(), table.numbers("probability").tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        'Nodules, "final" list\nx\n\n' + CLEAN,
        CLEAN.replace("seriesuid,coordX", "Series UID,COORD_X"),
        CLEAN.replace("coordX", "x"),
        CLEAN + "Total,-11.27,0.251\n",
        CLEAN.replace("Zoë", ",[mm],-\nZoë\0"),
        CLEAN.replace("-12.5", "(12.5)").replace("0.25", "\uff10.25"),
        CLEAN.replace("-12.5", "12.5-"),
        f"```csv\n{CLEAN}```",
        CLEAN.replace("007", "seriesuid,coordX,probability\n007"),
        CLEAN.replace("-12.5", "\u221212.5 mm").replace("0.25", "25%"),
        'note,probability,coordX,seriesuid\n"a,\nb","0,25","-12,5",Zoë\n,"0,001","1,234",007',
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == (["Zoë", "007"], [-12.5, 1.234], [0.25, 0.001])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.234", '"1,234"'), "line 3: coordX is '1,234', which is ambiguous"),
        (CLEAN.replace(",", ";").replace("12.5", "12,5"), "line 3: coordX is '1.234', which is ambiguous"),
        (CLEAN.replace(".", ","), "line 2: 5 cells under 3 headings"),
        (CLEAN.replace("1.234", "NaN"), "line 3: coordX is 'NaN'"),
        (CLEAN.replace("1.234", "#DIV/0!"), "line 3: coordX is '#DIV/0!'"),
        (CLEAN.replace("007,1.234,1e-3", "Total,-12.5,0.25"), "line 3: 'Total' may be a scan or a row of sums"),
        (CLEAN * 20 + "\0" * 40, "damaged"),
        (CLEAN.replace("007", ""), "line 3: seriesuid is empty"),
        (CLEAN.replace(",1e-3", ""), "line 3: probability is empty"),
        (CLEAN.replace("Zoë", '"Zoë'), "line 2: a quotation mark"),
        (CLEAN.replace("probability", "coordx"), "2 columns for coordX"),
        (CLEAN.replace("coordX", "left"), "no column coordX"),
        (CLEAN.partition("\n")[2], "no header row"),
        ("\n", "is empty"),
        (b"PK\x03\x04", "damaged workbook"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(LungdetError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("cell", ["-1,298.5", "-1.298,5", "-1\u00a0298,5", "-1'298.5"])
def test_thousands_may_be_separated_where_the_decimals_show_how(tmp_path, cell):
    assert read(tmp_path, f"seriesuid;coordX;probability\na;{cell};1\n")[1] == [-1298.5]


def test_a_header_alone_is_a_table_without_rows(tmp_path):
    assert read(tmp_path, CLEAN.partition("\n")[0]) == ([], [], [])
