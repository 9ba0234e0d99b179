import pytest

from tests.support.running import loop, run, stage


@pytest.mark.parametrize(
    ("config", "level", "line"),
    [
        ({"message": "Item {{context.item}}"}, "INFO", "say: Item 100%s"),
        ({"message": "Odd", "level": "WARN", "data": {"a": None}}, "WARNING", 'say: Odd {"a":null}'),
        ({"data": None, "level": "debug"}, "DEBUG", "say: null"),
        ({"message": "x" * 20_000}, "INFO", "say: " + "x" * 10_000),
    ],
    ids=["template", "data", "null", "long"],
)
def test_it_logs_a_line_and_leaves_the_value_alone(config, level, line, tmp_path, caplog):
    caplog.set_level("DEBUG", "airflow_batch.components.builtin.logger")
    assert run({"stages": loop(stage("say", "logger", config), items=["100%s"])}, tmp_path) == ["100%s"]
    assert [(each.levelname, each.message) for each in caplog.records if "logger" in each.name] == [(level, line)]
