import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbda.names import UNKNOWN, ClassIndex, keep_apart, suggestion, written_labels

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.sampled_from(["a", "a (2)", "a (3)", "a (2) (2)", "b"]), max_size=8))
def test_repeated_names_are_kept_apart_and_the_first_of_each_is_unchanged(names):
    distinct = keep_apart(names)
    assert len(set(distinct)) == len(names)
    assert all(distinct[names.index(name)] == name for name in names)


@seeded
@given(st.lists(st.sampled_from(["unknown", "Unknown", "unknown (class)", "a"]), unique=True))
def test_no_class_is_written_as_a_rejection_or_as_another_class(classes):
    assert len({UNKNOWN, *written_labels(classes, True)}) == len(classes) + 1
    assert written_labels(classes, False) == classes


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("Back Pack", [0]),
        ("BACK-PACK ", [0]),
        ("Cafe\u0301", [1]),
        ("cardigan", [2]),
        ("CARDIGAN", [2, 3]),
        ("-1", [4]),
        ("1", []),
        ("back", []),
    ],
)
def test_a_class_is_found_by_any_spelling_that_fits(name, found):
    assert ClassIndex(["back_pack", "café", "cardigan", "Cardigan", "-1"]).candidates(name) == found


def test_numbers_in_a_name_are_not_run_together():
    index = ClassIndex(["bay 1-11", "bay 11-1", "1-2"])
    assert [index.candidates(name) for name in ("Bay1_11", "bay 111", "12")] == [[0], [], []]


def test_only_a_close_name_is_suggested():
    assert suggestion("mugg", ["bike", "mug"]) == " Did you mean 'mug'?"
    assert suggestion("zebra", ["bike", "mug"]) == ""
