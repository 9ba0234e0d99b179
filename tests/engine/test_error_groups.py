from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.engine.error_groups import ErrorGroup, covers, grouped, merged, shape_of
from airflow_batch.engine.search.failures import FailureFile, Failures


def failures(messages):
    return [{"index": n, "item": n, "stage": "s", "type": "E", "message": text} for n, text in enumerate(messages)]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("postcode is missing", "card declined", False),
        ("'postcode' is required", "'city' is required", False),
        ('answered 400: {"error": "card declined"}', 'answered 400: {"error": "no postcode"}', False),
        ("GET http://a/1 answered 404", "GET http://a/1 answered 500", False),
        ("GET http://a/b/one?x=1 answered 404", "GET http://a/b/two answered 404", True),
        ("Order SO-17 costs 1,200.50 EUR", "Order 9f3c-aa costs 7 EUR", True),
        ("No user ann@example.org.", "No user bo.b@example.com.", True),
    ],
)
def test_messages_share_a_group_if_only_their_particulars_differ(one, other, is_same):
    assert len(merged(grouped(failures([one, other])))) == (1 if is_same else 2)


def test_many_names_make_one_group_and_spare_the_others():
    names = [f"Customer {letter} has no address" for letter in "abcdefghijklmnopqrstuvwxyz"]
    groups = merged(grouped(failures([*names, "card declined"])))
    assert [(group.shape, group.count) for group in groups] == [("Customer …", 26), ("card declined", 1)]
    assert "various messages" in str(groups[0])


def test_a_group_of_format_1_takes_in_the_later_ones():
    (group,) = merged([ErrorGroup("s", "E", 5, 0, "0", "old"), *grouped(failures(["new", ""]))])
    assert (group.count, group.message) == (7, "old")


MESSAGES = st.lists(st.sampled_from(["a", "b", "7", "…"]), max_size=4).map(" ".join)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(MESSAGES, max_size=30), st.integers(1, 10))
def test_groups_count_and_page_the_same_however_the_records_are_cut(messages, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("airflow_batch.engine.error_groups._MOST_VARIANTS", 2)
        whole = failures(messages)
        blocks = [whole[start : start + size] for start in range(0, len(whole), size)]
        files = [FailureFile(len(block), merged(grouped(block)), [block].copy) for block in blocks]
        groups = merged(group for file in files for group in file.groups)
        at_once = merged(grouped(whole))
    assert Counter({g.shape: g.count for g in groups}) == Counter({g.shape: g.count for g in at_once})
    assert sum(group.count for group in groups) == len(whole)
    for group in groups:
        members = [failure for failure in whole if covers(group.shape, shape_of(failure["message"]))]
        assert len(Failures(files, "s", "E", group.shape)) == group.count == len(members)
        assert list(Failures(files, "s", "E", group.shape).page(1, 5)) == members[1:6]
