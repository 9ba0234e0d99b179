"""A table that is kept as columns resumes after a crash as JSON Lines do."""

import pytest

from tests.engine.test_crashes import crashes, undisturbed
from tests.support.running import RUN_ID, loop, report, run, stage, transform

pytestmark = [pytest.mark.usefixtures("small_sizes"), pytest.mark.slow]


def test_a_reader_and_a_loop_of_batches_that_die_at_any_operation(tmp_path):
    rows = ("many,x\n" if n % 13 == 4 else f"{n},abcdefghijklmnop\n" for n in range(16))
    (tmp_path / "a.csv").write_text("n,pad\n" + "".join(rows))
    read = stage("read", "read_file", {"path": "a.csv", "columns": {"n": "integer"}, "max_failed_records": 1})
    share = transform("share", "merge(@, {share: 6 / (n % 7)})")
    pipeline = {
        "stages": [read, *loop(share, items="{{stages.read.output}}", break_on_error=False, block_size=6)],
        "result": ["{{stages.read.failures[*].line}}", "{{sum(stages.each.output[?n < `4`].share)}}"],
    }
    expected = undisturbed(tmp_path, pipeline)
    assert (expected[0], [each["item"]["n"] for each in expected[1]["failures"]]) == ([[6], 11], [0, 7, 14])
    for at in crashes(tmp_path, lambda store: run(pipeline, tmp_path, store=store)):
        assert (run(pipeline, tmp_path, run_id=RUN_ID), report(tmp_path)) == expected, at
        assert len({path.parents[6].name for path in tmp_path.glob("work/**/*.frames")}) == 2
