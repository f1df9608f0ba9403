import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.study.definitions import list_studies, load_tables


def test_load_tables_grid_gives_every_combination(study):
    study.define_study("g", "grid: {alpha: [0.1, 1], strategy: [fedavg, fedprox]}")
    rows = load_tables("g", study.config_dir)["g"].rows
    assert len(rows) == 4
    assert rows["alpha = 1, strategy = fedprox"] == {"alpha": 1, "strategy": "fedprox"}


@pytest.mark.parametrize("name", list_studies(None))
def test_load_tables_built_in_study_has_titled_tables(name):
    tables = load_tables(name, None)
    assert all(table.rows and table.title != key for key, table in tables.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows: {a: {}}\ncolumns: [auc]", "unknown column 'auc'"),
        ("rows_from: [mine]", "includes itself"),
        ("- a list", "is not a study"),
        ("title: Nothing", "has no rows"),
        ("rows: {a: {}}\nseeds: []", "seeds"),
        ("rows: {a: {}}\nagainst: {a: [b]}", "has no row 'b'"),
        ("rows: " + "[" * 5000, "not valid YAML"),
        (f"grid: {dict.fromkeys('abcdefgh', None)}".replace("None", str([*range(10)])), "1,000"),
    ],
    ids=lambda value: value[:20],
)
def test_load_tables_invalid_file_is_refused(study, text, message):
    study.define_study("mine", text)
    with pytest.raises(InputError, match=message):
        load_tables("mine", study.config_dir)
