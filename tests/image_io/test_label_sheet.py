import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.diagnoses import Diagnosis
from fedmaf_flwr.image_io.label_sheet import read_demographics, read_labels
from fedmaf_flwr.image_io.source import Demographics
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.scans.subtypes import SUBTYPES

HEADER = (
    "PatientNumber,SliceNumber,Intraventricular,Intraparenchymal,Subarachnoid,Epidural,Subdural,"
    "No_Hemorrhage,Fracture_Yes_No\n"
)
POSITIVE_ROW = "49,2,0,1,0,1,0,0,1"
SHEET = f"{HEADER}49,1,0,0,0,0,0,1,0\n{POSITIVE_ROW}\n"
DEMOGRAPHICS_HEADER = '"Patient Number","Age\n(years)","Gender","Note"\n'
LONG_TABLE = "ID,Label\n" + "".join(
    f"ID_a1_{name},{int(name in ('epidural', 'any'))}\n" for name in (*SUBTYPES, "any")
)
VOTE_HEADER = "name," + ",".join(
    f"R{reader}:{name}" for reader in "123" for name in ("ICH", "IPH", "IVH", "SDH", "EDH", "SAH")
)
EQUIVALENT_SHEETS = {
    "as published": "\ufeff" + SHEET.replace("\n", "\r\n"),
    "carriage returns": SHEET.replace("\n", "\r"),
    "semicolons": "sep=;\n" + SHEET.replace(",", ";"),
    "tabs": SHEET.replace(",", "\t"),
    "padded": SHEET.replace(",", " , "),
    "title and empty rows": "Labels\n\n" + SHEET + ",,,,,,,,\n\n",
    "lower case": SHEET.lower(),
    "floats": SHEET.replace(",0", ",0.0").replace(",1", ",1.0").replace("49", "49.0"),
    "numpy": SHEET.replace("49", "4.900000000000000000e+01"),
    "exponents": SHEET.replace(",0", ",0E+00").replace(",1", ",1E+00"),
    "empty for no": HEADER + "49,1,,,,,,1,\n49,2,,1,,1,,0,1\n",
    "subtypes in words": "Subject,Slice,Subtypes\n49,1,none\n49,2,EDH + intraparenchymal bleed\n",
    "totals": SHEET + "Total,,0,1,0,1,0,1,1\n",
    "concatenated twice": SHEET + SHEET,
    "pandas index": "".join(
        f"{index or ''},{line}\n" for index, line in enumerate(SHEET.splitlines())
    ),
    "no subtypes if negative": SHEET.replace("1,0,0,0,0,0,1", "1,,,,,,1"),
}


@pytest.fixture
def write_sheet(tmp_path):
    def write_text(text):
        (path := tmp_path / "labels.csv").write_bytes(text.encode())
        return path

    return write_text


@pytest.mark.parametrize("form", EQUIVALENT_SHEETS)
def test_read_labels_resaved_sheet_gives_same_diagnoses(write_sheet, form):
    entries = read_labels(write_sheet(EQUIVALENT_SHEETS[form]))
    assert {normalize_id(entry.patient) for entry in entries} == {"49"}
    assert {entry.number: entry.diagnosis for entry in entries} == {
        1: Diagnosis(False),
        2: Diagnosis(True, ("epidural", "intraparenchymal")),
    }


@pytest.mark.parametrize("column", range(8))
def test_read_labels_missing_cell_is_rejected(write_sheet, column):
    for replacement in ([""], [" "], ["NaN"], ["n/a"], ["#DIV/0!"], ["inf"], ["-"], []):
        cells = POSITIVE_ROW.split(",")
        cells[column : column + 1] = replacement
        with pytest.raises(InputError, match="line 3"):
            read_labels(write_sheet(SHEET.replace(POSITIVE_ROW, ",".join(cells))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            SHEET + "49,3,0,0,0,1,0,1,0\n",
            "line 4: No_Hemorrhage says .* no haemorrhage, and epidural",
        ),
        (SHEET + "49,3,0,0,0,0,0,,0\n", "line 4: No_Hemorrhage is empty"),
        (SHEET + "49,3,0,0,0,0,NaN,1,0\n", "line 4: Subdural is 'NaN'"),
        (SHEET + "49,3,0,0,0,2,0,0,0\n", "line 4: Epidural is '2'"),
        (SHEET + "49,3.5,0,0,0,0,0,1,0\n", "line 4: SliceNumber is '3.5'"),
        (SHEET + f"49,{'9' * 5000},0,0,0,0,0,1,0\n", "line 4: SliceNumber is '999"),
        (SHEET + "49,3,0,0,0,0,0,0,1,0\n", "line 4: it has more cells"),
        (SHEET.replace("1,0\n", '1,"0\n'), "line 2: a quotation mark"),
        (SHEET.replace("Subdural", "Other"), "no column for: subdural"),
        (SHEET.replace("Fracture_Yes_No", "epidural"), "two columns for epidural"),
        ("", "no column for: patient or scan"),
        ("patient,subtype\nP1,unknown", "line 2: the subtype is 'unknown'"),
        ("patient,subtype\nP1,#N/A", "line 2: the subtype is '#N/A'"),
        ("patient,label,subtype\nP1,0,bleed", "line 2: label says that there is no haemorrhage"),
        ("patient,Label (0=yes/1=no),age\nP1,1,50", "no column for: label"),
        ("patient,Label (0=bleed/1=normal)\nP1,1", "no column for: label"),
        ("patient,Diagnosis,age\nP1,1,50", "Rename one of Diagnosis to label"),
        (LONG_TABLE + "ID_a1_any,0\n", "line 8: an earlier row gives ID_a1_any the other label"),
        (LONG_TABLE.replace("a1_epidural", "a1"), "line 2: ID is 'ID_a1'"),
        (LONG_TABLE + "ID_a2,0\n", "line 8: ID is 'ID_a2'"),
        (LONG_TABLE.replace("ID_a1_subdural,0\n", ""), "ID_a1 has no row for: subdural"),
        (LONG_TABLE.replace("any,1", "any,0"), "ID_a1_any is 0 and ID_a1_epidural is 1"),
        ("name,R1:ICH,R2:ICH\na,1,0", "line 2: the majority of R1:ICH, R2:ICH is a tie"),
        ("name,R1:ICH,R2:ICH,R3:ICH\na,1,,0", "line 2: R2:ICH is empty"),
    ],
    ids=lambda value: value[-30:],
)
def test_read_labels_invalid_sheet_is_rejected_with_location(write_sheet, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_sheet(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("patient,subtype\nP1,ICH", Diagnosis(True)),
        ("patient,subtype\nP1,no haemorrhage", Diagnosis(False)),
        ("patient,label,subtype\nP1,1,unknown", Diagnosis(True)),
        ('patient,"ICH (0=no, 1=yes)",age\nP1,1,50', Diagnosis(True)),
        ("Patient,Patient ID,Accession,label\nA. Name,P1,,yes\nGrand Total:,,,1", Diagnosis(True)),
        (LONG_TABLE, Diagnosis(True, ("epidural",))),
        (LONG_TABLE * 2 + "Total,4\n", Diagnosis(True, ("epidural",))),
        (f"{VOTE_HEADER}\na,1,1,0,1,0,0,1,0,0,1,0,0,0,0,0,0,0,0", Diagnosis(True, ("subdural",))),
        (f"{VOTE_HEADER}\na,1,1,0,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0", Diagnosis(False)),
        ("name,R1:ICH,R2:ICH,label\na,1,0,1", Diagnosis(True)),
    ],
)
def test_read_labels_label_forms_give_diagnosis(write_sheet, text, expected):
    (entry,) = read_labels(write_sheet(text))
    assert entry.diagnosis == expected


@pytest.mark.parametrize(
    ("cells", "age", "sex"),
    [
        ('0.583333333,"Male",', 0.583333333, 1),
        ('"0,5",f', 0.5, 0),
        ("5.0E-01,FEMALE,", 0.5, 0),
        ("0,M,", 0, 1),
        ("NaN,M,", None, 1),
        ("35,#N/A,", 35, None),
        (",,", None, None),
    ],
)
def test_read_demographics_parses_age_and_sex(write_sheet, cells, age, sex):
    (entry,) = read_demographics(write_sheet(f"{DEMOGRAPHICS_HEADER}049,{cells}\n"))
    assert entry.demographics == Demographics(age, sex)


@pytest.mark.parametrize("cells", ["-1,M", "999,M", "+nan,M", "7M,M", "35,1", "0,5,M"])
def test_read_demographics_ambiguous_value_is_rejected(write_sheet, cells):
    with pytest.raises(InputError, match=r"line 3: (Age \(years\)|Gender) is '"):
        read_demographics(write_sheet(f"{DEMOGRAPHICS_HEADER}49,{cells}\n"))


def test_read_labels_row_limit_is_higher_for_long_table(write_sheet, monkeypatch):
    monkeypatch.setattr("fedmaf_flwr.image_io.spreadsheet.MAX_ROWS", 2)
    assert len(read_labels(write_sheet(LONG_TABLE))) == 1
    with pytest.raises(InputError, match="over 2 rows"):
        read_labels(write_sheet(SHEET))
