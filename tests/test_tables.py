"""How the command reads tables."""

import gzip
import re
import zipfile

import pytest

from torchkernels.command.datasets import read_csv
from torchkernels.command.tables import DataError, read_table

CLEAN = "a,b,y\n1.5,950,3.25\n-2.5,1250,1.5\n0.5,2400,2.75\n3.5,1,-4.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
LABELLED = "".join(f"{label},{line}\n" for label, line in zip(["site", *"NESW"], CLEAN.split(), strict=True))


@pytest.fixture
def saved(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def assert_clean(data, names=("a", "b", "y")):
    assert (*data.input_names, data.target_name) == names
    assert data.inputs.tolist() == [[1.5, 950], [-2.5, 1250], [0.5, 2400], [3.5, 1]]
    assert data.targets.tolist() == [3.25, 1.5, 2.75, -4.5]


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1250", "1.250").replace("2400", "2.400"),
    "thousands spaces": GERMAN.replace("1250", "1\u00a0250").replace("2400", "2 400,0"),
    "thousands commas": CLEAN.replace("1250", '"1,250"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "byte order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "quotes": re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
    "constant column": "c," + CLEAN.strip().replace("\n", "\n7,"),
    "minus signs": CLEAN.replace("-", "−"),
    "sep line": "\ufeffsep=;\r\n" + GERMAN,
    "title": "Survey, spring\n\n" + GERMAN,
    "comments": "# Made by a logger; version 2\n# a, b and y\n" + CLEAN,
    "row numbers": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.split())),
    "labels": LABELLED.replace("N,", "4th Avenue,"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "label of two lines": LABELLED.replace("N,", '"N,\nnorth",'),
    "total": LABELLED + "Total,3,4601,3\n",
    "total of some columns": LABELLED + "Grand total:,,4601,3\n",
    "total in an input": CLEAN + "TOTAL,4601,3\n",
    "total first": LABELLED.replace("N,", "Total,3,4601,3\nN,"),
    "subtotals": LABELLED.replace("S,", "Subtotal,-1,2200,4.75\nS,") + "Subtotal,4,2401,-1.75\nTotal,3,4601,3\n",
    "a firm called Total": LABELLED.replace("E,", "Total,").replace("W,", "Total,"),
}


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them(form, saved):
    assert_clean(read_csv(saved(SAME[form])))


REFUSED = {
    "Line 4 .* column 'b' is empty": CLEAN.replace("2400", ""),
    "Line 3 .* column 'b' holds 'north'": CLEAN.replace("1250", "north"),
    "Line 5 .* holds 'inf'": LABELLED.replace("N,", '"N\nnorth",').replace("2400", "inf"),
    "holds '1e999'": CLEAN.replace("1250", "1e999"),
    "holds '10²'": CLEAN.replace("1250", "10²"),
    "holds '1.5 kg'": re.sub(r"(?m)^(-?[\d.]+)", r"\1 kg", CLEAN),
    "holds '0.5', which is not a number with the decimal mark ','": GERMAN.replace("0,5", "0.5"),
    "Line 3 .* '1.250', which could be 1.25 or 1250": "a;y\n950;1\n1.250;2\n2.400;4\n",
    "Line 3 .* '1,250', which could be 1250 or 1.25": 'a,y\n950,1\n"1,250",2\n7,4\n',
    "Line 6 .* is labelled 'Total'": LABELLED + "Total,0.75,4601,3\n",
    "Line 6 .* is labelled 'Average'": LABELLED + "Average,0.75,1150.25,0.75\n",
    "Line 6 .* is the total of the rows above": "n,a,y\nN,1,2\nE,5,3\nS,2,8\nW,4,1\nYhteensä,12,14\n",
    "Line 2 .* holds units": CLEAN.replace("y\n", "y\nm,kg,s\n"),
    "Line 1 .* own name, but reads: '1.5": CLEAN.partition("\n")[2],
    "own name, but reads: 'a,a,y'": CLEAN.replace("b", "a"),
    "own name, but reads: 'In,,Out'": "In,,Out\n" + CLEAN,
    "line 6 has 4 cells": CLEAN + "1,2,3,4\n",
    "Line 3 .* opens a quote": 'a,y,note\n1,2,\n2,3,"big\n3,5,\n4,1,"small\n5,2,\n',
    "holds '01/02/2024'.* dates as 2024-01-31": "a,y\n01/02/2024,1\n02/02/2024,2\n03/02/2024,4\n",
    "Line 3 .* '2024-02-30'": "a,y\n2024-02-01,1\n2024-02-30,2\n2024-03-01,4\n",
    "Line 3 .* with a time zone": "a,y\n2024-02-01T10:00Z,1\n2024-02-02T10:00,2\n2024-03-01T10:00Z,4\n",
    "target 'y' holds dates": "a,y\n1,2024-01-01\n2,2024-01-02\n3,2024-01-04\n",
    "target 'note' holds no numbers": "a,y,note\n1,2,ok\n2,3,\n3,5,ok\n",
    "first row .* looks like data: N, 1.5": LABELLED.partition("\n")[2],
    "data.encoding": CLEAN.encode("utf-16"),
    "target 'y' is constant": "a,y\n1,2\n2,2\n3,2\n",
    "two columns": CLEAN.replace(",", " "),
    "0 rows": "a,y\n",
    "is empty": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_files_that_cannot_be_used_say_why(message, saved):
    with pytest.raises(DataError, match=message):
        read_csv(saved(REFUSED[message]))


@pytest.mark.parametrize("body", [GERMAN, CLEAN.replace(",", ";")])
def test_commas_in_the_names_of_a_semicolon_file(body, saved):
    names = ("Length, m", "Mass, kg", "Time, s")
    assert_clean(read_csv(saved(body.replace("a;b;y", ";".join(names)))), names)
    data = read_csv(saved("Length, m;Mass, kg\n1,5;2,5\n2,5;3,5\n4,5;1,5\n"))
    assert (data.input_names, data.targets.tolist()) == (["Length, m"], [2.5, 3.5, 1.5])


def test_a_total_is_left_out_when_its_label_is_not_an_input(saved):
    data = read_csv(saved(SAME["total"]), "Y", ["A ", "b"])
    assert_clean(data)
    assert data.left_out == ("line 6 (a total)",)


@pytest.mark.parametrize(("decimal", "expected"), [(",", [950, 1250, 2400]), (".", [950, 1.25, 2.4])])
def test_the_decimal_mark_can_be_named(decimal, expected, saved):
    assert read_csv(saved("a;y\n1;950\n2;1.250\n4;2.400\n"), decimal=decimal).targets.tolist() == expected


def test_numbers_keep_every_digit(saved):
    data = read_csv(saved("a,y\ntrue,0.000000000000000123456\nFALSE,0.30000000000000004\nTrue,1.250\n"))
    assert (data.inputs.flatten().tolist(), data.targets.tolist()) == ([1, 0, 1], [1.23456e-16, 0.1 + 0.2, 1.25])


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["1970-01-02", "1969-12-31 18:00", "2000-03"], [1, -0.25, 11017]),
        (["1970-01-02T00:00Z", "1970-01-02T06:00+06:00", "1970-01-01T00:00:00-03:00"], [1, 1, 0.125]),
    ],
)
def test_iso_dates_are_days_since_1970(cells, days, saved):
    path = saved("when,y\n" + "".join(f"{cell},{i}\n" for i, cell in enumerate(cells)))
    assert read_csv(path).inputs.flatten().tolist() == days


@pytest.mark.parametrize("content", ["depth\n1,5\n2\n", "Survey\n\ndepth\n1,5\n2\n", 'depth,\n"1,5",\n2,\n'])
def test_a_table_of_one_column(content, saved):
    table = read_table(saved(content), "utf-8")
    assert (table.names, table.column("depth")) == (["depth"], ["1,5", "2"])


def test_compressed_files_are_read_whole_or_refused(saved, tmp_path):
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN)
    packed = {"table.csv.gz": gzip.compress(CLEAN.encode()), "table.zip": (tmp_path / "table.zip").read_bytes()}
    for name, content in packed.items():
        assert_clean(read_csv(saved(content, name)))
        with pytest.raises(DataError, match="cut short"):
            read_csv(saved(content[:-12], name))
