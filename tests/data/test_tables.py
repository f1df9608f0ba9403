import pytest
from data.builders import build_scans

from fedmaf_flwr.data.assignment import Assignment, SiteScans
from fedmaf_flwr.data.tables import build_partition_table, build_slice_table, build_split_table

TWO_SUBTYPES = ("epidural", "subarachnoid")


@pytest.fixture
def assignment():
    scans = build_scans([[TWO_SUBTYPES, ("epidural",), ()], [()], [(), ()], [("subdural",)], [()]])
    sites = {
        "x": SiteScans(train=scans[:2], validation=scans[3:4]),
        "y": SiteScans(train=[scans[2].drop_metadata()], validation=()),
    }
    return Assignment(sites=sites, test=scans[4:], excluded=(), notes=())


def test_build_split_table_counts_each_part(assignment):
    table = build_split_table(assignment)
    assert " ".join(table[0]) == (
        "part patients positive_patients slices positive_slices "
        "epidural subdural subarachnoid intraparenchymal intraventricular"
    )
    assert [list(row.values()) for row in table] == [
        ["train", 3, 1, 6, 2, 2, 0, 1, 0, 0],
        ["validation", 1, 1, 1, 1, 0, 1, 0, 0, 0],
        ["test", 1, 0, 1, 0, 0, 0, 0, 0, 0],
    ]


def test_build_partition_table_counts_each_site(assignment):
    assert [list(row.values()) for row in build_partition_table(assignment)] == [
        ["x", 2, 1, 4, 2, 2, 0, 1, 0, 0, 1, True],
        ["y", 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, False],
    ]


def test_build_slice_table_has_one_row_per_slice():
    scan, single_slice_scan = build_scans([[(), TWO_SUBTYPES, ()], [()]])
    table = build_slice_table([scan, single_slice_scan.drop_metadata()])
    assert table["position"].tolist() == [0, 0.5, 1, 0.5]
    assert table["label"].tolist() == table["subarachnoid"].tolist() == [0, 1, 0, 0]
    assert table["age"].isna().tolist() == [False, False, False, True]
    assert list(build_slice_table([])) == list(table)
