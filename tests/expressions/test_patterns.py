import pytest

from airflow_batch.expressions.functions.patterns import _quick_length


@pytest.mark.parametrize("pattern", ["(a+)+$", "(a|a)*$", "(?:ab){2,}", r"(a)\1", "(?x)(a+) +", "(?R)", "a{e<=3}"])
def test_a_pattern_that_may_take_long_is_always_timed(pattern):
    assert _quick_length(pattern) == 0


def test_each_repeat_shortens_the_texts_that_are_searched_without_a_clock():
    lengths = [_quick_length(pattern) for pattern in ("([0-9]+)", r"(?P<a>\w+)-(\d{1,4})", ".*a.*b.*c", ".*" * 30)]
    assert lengths == [1000, 99, 31, 1]
