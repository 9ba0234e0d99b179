import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, load_pipeline
from airflow_batch.store import open_store
from tests.support.cases import CASES, check_writes, lay_out, same
from tests.support.running import plain


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (case.env or {}).items():
        monkeypatch.setenv(name, text)

    def run():
        pipeline = load_pipeline(lay_out(case, tmp_path))
        return plain(LocalRunner(open_run(open_store("work", create=True), pipeline, "case", case.input)).finish())

    if case.exit:
        with pytest.raises(BatchError) as caught:
            run()
        assert isinstance(caught.value, InvalidPipelineError | InvalidInputError) == (case.exit == 2)
        assert [text for text in case.mentions if text not in str(caught.value)] == []
    else:
        result = run()
        assert same("<any>" if case.result is None and case.writes else case.result, result), result
    check_writes(case, tmp_path)


@pytest.mark.parametrize(
    ("want", "got"),
    [(1, True), ([False], [0]), ({"a": 1}, {"a": 1, "b": 2}), ([1], [1, 1]), ("<time>", "2026-01-01T00:00:00")],
)
def test_what_is_not_the_same(want, got):
    assert not same(want, got)
