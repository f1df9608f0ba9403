from hypothesis import given, settings
from hypothesis import strategies as st

from fedmaf_flwr.scans.identifiers import make_natural_sort_key, normalize_id


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 10**40))
def test_normalize_id_spellings_of_integer_are_equal(number):
    spellings = (number, f"00{number}", f" {number}.0", f"{number},00", f"{number}.000000")
    assert {normalize_id(spelling) for spelling in spellings} == {str(number)}


def test_normalize_id_possibly_different_ids_stay_distinct():
    ids = ["1", "1.000", "1000", "1.1", "1.10", "p1", "p01", "1e3"]
    assert len(set(map(normalize_id, ids))) == len(ids)


def test_normalize_id_ignores_case_and_unicode_form():
    assert normalize_id("Zu\u0308rich\u00a0Nord") == normalize_id("ZÜRICH NORD")


def test_natural_sort_key_orders_numbers_by_value():
    assert sorted(["p10", "10", "p2", "2"], key=make_natural_sort_key) == ["2", "10", "p2", "p10"]
