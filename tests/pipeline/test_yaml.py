import json
import random

import pytest
import yaml

from airflow_batch.pipeline import InvalidPipelineError, find_pipelines, parse_pipeline, pipeline_name, rebuild_pipeline
from airflow_batch.pipeline.documents import Document
from airflow_batch.pipeline.problems import Problems
from airflow_batch.values import encode

HEAD = "stages:\n  - id: t\n    component: json_transform\n    config:\n"


def read(text):
    value = Document(text, "a.yaml").parse(problems := Problems("a.yaml"))
    assert problems.found == []
    return value


@pytest.mark.parametrize(
    ("text", "as_json"),
    [
        (
            "[no, yes, on, off, y, 1:30, 2026-01-31, 1_000, 0b1, =]",
            '["no","yes","on","off","y","1:30","2026-01-31","1_000","0b1","="]',
        ),
        (
            "[true, False, TRUE, ~, null, 'null', !!str 7, !!int '7', tRue]",
            '[true,false,true,null,null,"null","7",7,"tRue"]',
        ),
        ("[7, -7, +7, 010, 0o10, 0x1F, 1.5, .5, 5., 1e3]", "[7,-7,7,10,8,31,1.5,0.5,5.0,1000.0]"),
        (
            "[0.12345678901234567890123, 123456789012345678901234]",
            "[0.12345678901234567890123,123456789012345678901234]",
        ),
        ("{200: a, 1.10: b, true: c, null: d, e: }", '{"200":"a","1.10":"b","true":"c","null":"d","e":null}'),
        ("a: &x {p: 1, q: 2}\nb: {q: 3, <<: *x}\nc: {'<<': 1}", '{"a":{"p":1,"q":2},"b":{"p":1,"q":3},"c":{"<<":1}}'),
        ("a: |\n  \n      \n    x\n     y\nb: >\n \nc: 1", '{"a":"\\n\\nx\\n y\\n","b":"","c":1}'),
        (
            "a:\t1\t# one\n\t# more\n\t\nb: |\t# two\n  \tx\t# y\nc:\n  -\tp\tq\t\nd: 'x\ty'\t\ne: \"\\\t\"",
            '{"a":1,"b":"\\tx\\t# y\\n","c":["p\\tq"],"d":"x\\ty","e":"\\t"}',
        ),
        (
            "a: >\n  {{ x[?y\n  == '}}'] }}\nb: |+\n\n  {{x}}\n\nc: |\n  {{x}} {{y}}\nd: '{{x}} '",
            '{"a":"{{ x[?y == \'}}\'] }}","b":"{{x}}","c":"{{x}} {{y}}\\n","d":"{{x}} "}',
        ),
        ("\ufeff---\r\na: |\r\n  x\r\n  y\r\n---\r\n", '{"a":"x\\ny\\n"}'),
        ('a: "\\ud83d\\ude00"', '{"a":"😀"}'),
        ("a: Hello {{ input.who }}", '{"a":"Hello {{ input.who }}"}'),
    ],
)
def test_the_core_schema(text, as_json):
    assert encode(read(text)).decode() == as_json


def test_what_another_library_writes_is_read_back():
    rng = random.Random(17)

    def value(depth):
        if depth and rng.random() < 0.7:
            members = [value(depth - 1) for _ in range(rng.randrange(4))]
            return members if rng.random() < 0.5 else {f"k{n}": member for n, member in enumerate(members)}
        return rng.choice([None, True, 0, -3, 2.5, "", "no", "7", "a: b", "{{ x }}", "é\n#", " pad ", "@", "*"])

    for _ in range(60):
        data = {"data": value(4)}
        assert read(yaml.safe_dump(data, default_flow_style=rng.choice([True, False, None]))) == data
        assert read(json.dumps(data, indent=1)) == data


LAUGHS = "a0: &a0 [xxxxxxxxxx]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (HEAD + "      expresion: '@'\n", 5, "Did you mean 'expression'"),
        (HEAD + "      data: {{ input.a }}\n", 5, "in quotes"),
        (HEAD + "      data: {{input.a}}/b\n      expression: a\n", 5, "YAML reads {{"),
        (HEAD + "      data:\n        - {{ not_null(input.a, 'x') }}\n", 6, "YAML reads {{"),
        (HEAD + "      data: {url: /a/{{ input.a }}}\n", 5, "YAML reads {{"),
        (HEAD + "      expression: {id: id}\n", 5, "in quotes"),
        (HEAD + "      expression: @\n", 5, "in quotes"),
        (HEAD + "      expression: !paid\n", 5, "as a tag"),
        (HEAD + "      data: !!python/object/apply:os.getcwd []\n", 5, "as a tag"),
        (HEAD + "      data: 1\n      data: 2\n", 6, "repeated. It is on line 5"),
        (HEAD + "      data: .inf\n", 5, "cannot hold"),
        (HEAD + "      data: &a [*a]\n", 5, "no anchor"),
        (HEAD + '      data: "open\n\n\n', 5, "Not valid YAML"),
        (HEAD + '      data: "\\d"\n', 5, "backslash"),
        (HEAD + "\tdata: 1\n", 5, "tab"),
        (HEAD + "      data: \x01\n", 5, "U+0001"),
        (HEAD + "      data: 1\n---\nstages: []\n", 7, "second YAML document"),
        (HEAD + "      data: " + "[" * 300 + "]" * 300, 5, "200 levels"),
        (HEAD + "      data:\n        id:\xa07\n", 6, "no-break space"),
        ("tags:\xa0[]\n" + HEAD, 1, "no-break space"),
        ("```yaml\n" + HEAD, 1, "code fence"),
        (LAUGHS, 8, "larger than 16 MB"),
        ("# Nothing yet.\n", 1, "empty"),
    ],
    ids=lambda each: each[-30:] if isinstance(each, str) else None,
)
def test_a_problem_has_its_line(text, line, words):
    with pytest.raises(InvalidPipelineError) as caught:
        parse_pipeline(text, "a.pipeline.yml")

    [problem] = caught.value.problems
    assert (problem.line, words in str(problem)) == (line, True), problem


def test_files_are_found_and_named_even_when_broken(tmp_path):
    for name, text in {"a.pipeline.yaml": "stages: [", "b.pipeline.yml": "x: [\nname: kept\n", "c.yaml": ""}.items():
        (tmp_path / name).write_text(text)

    assert [pipeline_name(path) for path in find_pipelines(tmp_path)] == ["a", "kept"]


def test_pinned_sources_keep_their_format_when_the_file_gets_another(tmp_path):
    pipeline = parse_pipeline(HEAD + "      data: no\n", "a.pipeline.yaml")

    assert rebuild_pipeline(pipeline.sources(), tmp_path / "a.pipeline.json").digest == pipeline.digest


def test_an_optional_key_that_is_left_empty_is_not_given():
    text = """
description:
tags:
  # - nightly
stages:
  - id: get
    component: http_request
    depends_on:
    retry: {attempts: 2, delay: }
    config:
      url: http://127.0.0.1/a
      headers:
      body: {description: }
      paginate: {items: body, next: headers.link, in: }
"""
    [stage] = parse_pipeline(text, "a.pipeline.yaml").spec.stages
    assert (stage.depends_on, stage.retry.delay) == ([], 1)
    assert stage.config == {
        "url": "http://127.0.0.1/a",
        "body": {"description": None},
        "paginate": {"items": "body", "next": "headers.link"},
    }
    for written, wrong in (("tags:", "tags: null"), ("tags:", "tgas:"), ("id: get", "id:")):
        with pytest.raises(InvalidPipelineError):
            parse_pipeline(text.replace(written, wrong), "a.pipeline.yaml")
