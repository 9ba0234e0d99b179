"""A table that stays columns gives what it gives as JSON Lines: random tables and pipelines are run both ways."""

import csv
import io
import json
import os
import re
from contextlib import contextmanager
from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.formats.arrow_json import python_values
from airflow_batch.formats.foreign import to_json
from airflow_batch.limits import Limits
from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import ListWriter
from airflow_batch.services.spilling import typed
from airflow_batch.settings import settings
from airflow_batch.store import Store, open_store
from airflow_batch.values import encode, encode_lines
from tests.support.files import context, cut_small, stored_list
from tests.support.running import loop, redrive, report, run, stage, stored_run, transform
from tests.support.spilling import run_stage

SEEDS = int(os.environ.get("SEEDS", 0))
"""Set it for a longer search."""

WORDS = [
    "de",
    "fr",
    "",
    " pad ",
    "é😀",
    "a,b",
    'say "hi"',
    "two\nlines",
    "=1+1",
    "-5",
    "back\\slash",
    "null",
    "NA",
    "\0",
]
MOMENTS = ["2026-01-01T12:00:00Z", "2026-01-01T13:00:00+01:00", "2026-01-01T12:30:00+02:00", "2026-01-02 08:00:00Z"]
ODD_NUMBERS = "4 -0 -0.0 1.250 1e3 5. -.5 007.5 00 1- 1.2.3 0.000001 0.30000000000000004 0.10000000000000000001 x $5"
CELLS = {
    "integer": (["0", "7", "-12", "9007199254740993"], ["", "007", "+1", "-0", " 3", "0x10", "1,000", "2.0", "9" * 20]),
    "number": (["1.5", "12.50", "-0.25", "3.0", "0.1", "999999999.999999"], ["", *ODD_NUMBERS.split()]),
    "boolean": (["true", "false"], ["", "Y", "0", "maybe"]),
    "date": (["2026-01-31", "2025-12-01"], ["", "31 Jan 2026", "2026-02-30", "2026-01-31 09:30:00"]),
    "datetime": (
        ["2026-01-31 09:30:00", "2025-12-01T23:59:59.5", "2026-01-31T00:00:00.000"],
        ["", "2026-01-31", "2026-02-30 09:30:00", "0001-01-01T00:00:00", "2026-01-31 09:30:00.1234567", *MOMENTS],
    ),
    "string": (WORDS[:2], [*WORDS, "\u2003wide\x1f", *MOMENTS]),
    None: (WORDS[:2], [*WORDS, "Total", "a"]),
}
ODD_ROWS = ["", " ", ",", '""', '"x"y', 'x"y', "Total", "\ufeffa", "1,2,3,4,5,6,7,8,9", '"",,,', ",,,", "a,b,c,d"]


def csv_text(random, kinds, count, delimiter=",", odd_rows=0.0):
    pools = [
        usual * 8 + random.sample(odd, random.choice([0, 0, 1, 3])) for usual, odd in map(CELLS.get, kinds.values())
    ]
    if random.random() < 0.3:
        pools = [[re.sub(r"(:\d\d[.\d]*)$", r"\1Z", cell) for cell in pool] for pool in pools]
    ending, out = random.choice(["\n", "\r\n", "\r"]), io.StringIO()
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(out, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerow(kinds)
    for _ in range(count):
        if random.random() < odd_rows:
            out.write(random.choice(ODD_ROWS).replace(",", delimiter) + ending)
        writer.writerow(map(random.choice, pools))
    return out.getvalue()


def outcome(work):
    try:
        return work()
    except BatchError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(SEEDS or 60))
def test_csv_gives_the_same_lines_failures_and_columns(seed, tmp_path):
    random = Random(seed)
    kinds = {name: random.choice(list(CELLS)) for name in "abcd"[: random.choice([1, 2, 4, 4])]}
    delimiter = random.choice(",,;\t|")
    (path := tmp_path / "t.csv").write_bytes(csv_text(random, kinds, 150, delimiter, random.choice([0, 0.03])).encode())
    config = {
        "path": str(path),
        "delimiter": delimiter,
        "columns": {name: kind for name, kind in kinds.items() if kind},
    }
    config |= random.choice([{}, {}, {"null_values": ["NA", "7"]}, {"decimal": "."}, {"quoting": False}])
    source = ReadFile.parse(config)

    def read(method):
        lines, failures, findings = b"", [], {}
        for piece in source.survey(context(tmp_path)):
            for chunk in method(piece, context(tmp_path)):
                failures += chunk.failures_from(lines.count(b"\n") + len(failures), "read")
                lines += chunk.lines if chunk.batch is None else chunk.batch.json_lines()
                findings = chunk.findings | findings
        return lines, failures, source.columns_of(findings), str(source.error_in(findings))

    with cut_small(random.choice([16, 64]), random.choice([900, 10**6])):
        assert outcome(lambda: read(source.read_batches)) == outcome(lambda: read(source.read))


ARROW_CELLS = {
    pa.int32(): [0, 7, -12],
    pa.uint64(): [1, 2**53 + 1, 2**64 - 1],
    pa.float64(): [1.5, 3.0, -0.25, 0.1, -0.0, 0.0, 1e20, 1 / 3],
    pa.float32(): [0.1, 2.0],
    pa.decimal128(12, 2): [Decimal("12.50"), Decimal("-0.01"), Decimal(3)],
    pa.decimal128(30, 10): [Decimal("0.1234567891"), Decimal("12345678901234567890.5")],
    pa.bool_(): [True, False],
    pa.string(): [*WORDS, *MOMENTS],
    pa.dictionary(pa.int32(), pa.string()): WORDS[:2],
    pa.date32(): [date(2026, 1, 31), date(2025, 12, 1), date(1, 1, 1)],
    pa.timestamp("ms"): [datetime(2026, 1, 31, 9, 30), datetime(2026, 1, 31, 9, 30, 0, 5000)],
    pa.timestamp("us", "UTC"): [datetime(2026, 1, 31, tzinfo=UTC), datetime(2026, 1, 31, 0, 0, 0, 1, UTC)],
    pa.list_(pa.int64()): [[], [1, 2], [None]],
    pa.struct({"x": pa.string()}): [{"x": "de"}, {"x": None}, {"x": 'say "hi"\n'}],
    pa.list_(pa.struct({'é"': pa.float64(), "on": pa.list_(pa.date32())})): [
        [None, {'é"': 2.0, "on": [date(2026, 1, 31), None]}],
        [{'é"': 1e20, "on": None}, {'é"': 0.1, "on": []}],
        [{'é"': 1 / 3, "on": [date(2026, 1, 31)]}],
    ],
}
READ = "{{stages.read.output}}"
KEYS = ["a", "b", "c", "n", "[a, b]", "[c]", "to_string(a)", "n % 7", "not_null(b, c)"]
CONDITIONS = ["item.n > 20", "item.a", "item.a && !item.b || item.n % 3 == 0", "item.b == item.c", "item.c > 1"]
CONDITIONS += ["type(item.a) == 'number' && item.a * 2 > 1 && item.n > 5", "index % 2 == 0", "length(item) > 1"]
METRICS = [
    "count()",
    "count(a)",
    "count_distinct(b)",
    "sum(n)",
    "avg(n * 0.25)",
    "sum(c)",
    "avg(c)",
    "min(b)",
    "max(c)",
]


def table_file(random, folder):
    """The config that reads a table of the columns n, a, b and c, of which c holds numbers."""
    if random.random() < 0.5:
        kinds = {
            "a": random.choice(list(CELLS)),
            "b": random.choice(list(CELLS)),
            "c": random.choice(["integer", "number"]),
        }
        header, *rows = csv.reader(io.StringIO(csv_text(random, kinds, 900), newline=""))
        with (folder / "t.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["n", *header], *([n, *row] for n, row in enumerate(rows))])
        columns = {name: kind for name, kind in kinds.items() if kind} | {"n": "integer"}
        config = random.choice([{}, {"path_as": "source"}])
        return {"path": str(folder / "t.csv"), "columns": columns, "max_failed_records": -1, **config}
    columns = {"n": pa.array(range(900))}
    for name, choices in (("a", list(ARROW_CELLS)), ("b", list(ARROW_CELLS)), ("c", list(ARROW_CELLS)[:6])):
        cells = ARROW_CELLS[kind := random.choice(choices)]
        pool = random.sample(cells, random.randint(1, len(cells))) + [None] * random.randrange(2)
        nulls = random.choice([0, 0, 0, 400])
        columns[name] = pa.array([None] * nulls + random.choices(pool, k=900 - nulls), kind)
    pq.write_table(pa.table(columns), folder / "t.parquet", row_group_size=300)
    return {"path": str(folder / "t.parquet")}


def some_stage(random, name, items):
    key, other = random.choice(KEYS), random.choice(KEYS)
    match random.choice(["filter", "sort", "distinct", "join", "aggregate", "loop", "folds"]):
        case "filter":
            return [stage(name, "filter", {"items": items, "condition": random.choice(CONDITIONS)})]
        case "sort":
            return [stage(name, "sort", {"items": items, "by": [random.choice([key, {"desc": key}]), other]})]
        case "distinct":
            keep = random.choice(["first", "last", {"max": other}, {"min": other}])
            return [stage(name, "distinct", {"items": items, "key": key, "keep": keep})]
        case "join":
            how = random.choice([{"how": "anti"}, {"how": "inner", "as": "m"}, {"as": "m"}, {"as": "b"}])
            right = {"items": "{{stages.read.output[:5]}}", "key": key} if key != "n" else {"items": READ, "key": key}
            config = {"left": items, "right": f"{{{{stages.{name}_right.output}}}}", "on": key, **how}
            return [stage(f"{name}_right", "distinct", right), stage(name, "join", config)]
        case "aggregate":
            metrics = dict(zip("nbc", random.sample(METRICS, 3), strict=True))
            return [stage(name, "aggregate", {"items": items, "group_by": {"a": key}, "metrics": metrics})]
        case "loop":
            body = [
                transform(
                    f"{name}_add",
                    random.choice(
                        [
                            "merge(@, {d: n * 2, e: [a]})",
                            "merge(@, {b: c, d: b})",
                            "{n: n, a: b, b: a, c: c}",
                            "merge(@, {d: 9 / (n % 50)})",
                        ]
                    ),
                )
            ]
            body += [stage(f"{name}_gate", "filter", {"condition": "item.n % 4 != 1"})] * random.randrange(2)
            return loop(*body, id=name, items=items, parallel=True, break_on_error=False, max_failed_records=-1)
    inner = items[2:-2]
    folds = f"[{{n: length({inner}), a: sum({inner}[*].n), b: max({inner}[?n > `9`].n), c: {inner}[*].c}}]"
    return [stage(name, "json_transform", {"data": f"{{{{ {folds} }}}}", "expression": "@"})]


@pytest.mark.parametrize("kind", ARROW_CELLS, ids=str)
def test_arrow_spells_each_type_as_python_does(kind):
    for cells in ([cell, None, cell, cell] for cell in ARROW_CELLS[kind]):
        array = pa.array(cells, kind).slice(1)
        if (plain := arrays.plain(array)) is not None:
            expected = to_json(python_values(array))
            assert repr(arrays.values_of(plain)) == repr(expected)
            assert not arrays.is_spelt_as_in_python(plain) or arrays.json_array(plain) == encode(expected)


@contextmanager
def as_columns(spill_memory_mb):
    """Small tables are kept as columns, and with no memory to spare they take the shortcuts for large ones."""
    memory = patch.dict(os.environ, AIRFLOW__BATCH__SPILL_MEMORY_MB=str(spill_memory_mb))
    with cut_small(256, 4000), memory, patch.object(Store, "limits", Limits(pushdown_bytes=40)):
        settings.cache_clear()
        yield
    settings.cache_clear()


@pytest.mark.parametrize(
    "seed",
    [*range(8), *(pytest.param(seed, marks=() if SEEDS else pytest.mark.slow) for seed in range(8, SEEDS or 70))],
)
def test_a_pipeline_gives_the_same_both_ways(seed, tmp_path):
    random = Random(seed)
    stages = [stage("read", "read_file", table_file(random, tmp_path)), *some_stage(random, "one", READ)]
    stages += some_stage(random, "two", "{{stages.one.output}}")
    for name, extension in (("read", "parquet"), ("one", "csv"), ("one", "jsonl"), ("two", "parquet"), ("two", "tsv")):
        config = {"data": f"{{{{stages.{name}.output}}}}", "path": f"out/{name}.{extension}"}
        stages.append(stage(f"{name}_{extension}", "write_file", config))
    pipeline = {
        "stages": stages,
        "result": ["{{stages.one.output}}", "{{stages.two.output}}", "{{stages.read.failures}}"],
    }

    def results(folder):
        result = outcome(lambda: encode(run(pipeline, folder)))
        if "% 50" in (text := json.dumps(pipeline)):  # An edit mends the records that have failed.
            result = result, outcome(lambda: encode(redrive(json.loads(text.replace("% 50", "% 50 + 1")), folder)))
        written = {path.name: path for path in folder.glob("out/*")}
        tables = {name: pq.read_table(path) for name, path in written.items() if name.endswith(".parquet")}
        files = {name: path.read_bytes() for name, path in written.items()}
        files |= {name: (table.schema, repr(table.to_pylist())) for name, table in tables.items()}
        kept = stored_run(folder).outcome("read").member("output", stored_run(folder).store)
        return (result, files, outcome(lambda: report(folder, "one") if isinstance(result, bytes) else None)), kept

    with as_columns(256), patch.object(ReadFile, "gains_from_batches", return_value=False):
        expected, kept = results(tmp_path / "lines")
    assert not kept.has_batches
    with as_columns(0):
        found, kept = results(tmp_path / "columns")
    assert kept.has_batches
    assert found == expected, stages


@pytest.mark.parametrize("count", [8, 12, 16, 24, 48])
def test_a_loop_spells_numbers_alike_near_the_size_from_which_it_decodes_only_some_fields(count, tmp_path):
    table = pa.table({"n": range(900), "price": [Decimal("1234567.50")] * 900, "large": [1e20] * 900})
    pq.write_table(table, tmp_path / "t.parquet")
    stages = [
        stage("read", "read_file", {"path": str(tmp_path / "t.parquet")}),
        stage("few", "filter", {"items": READ, "condition": f"item.n < {count}"}),
        *loop(transform("add", "merge(@, {d: n})"), id="each", items="{{stages.few.output}}"),
        stage("write", "write_file", {"data": "{{stages.each.output}}", "path": "out.jsonl"}),
    ]
    for name, gains in (("lines", False), ("columns", True)):
        limits = patch.object(Store, "limits", Limits(inline_bytes=0, pushdown_bytes=500))
        with limits, patch.object(ReadFile, "gains_from_batches", return_value=gains):
            run({"stages": stages}, tmp_path / name)
    assert (tmp_path / "columns/out.jsonl").read_text() == (tmp_path / "lines/out.jsonl").read_text()


@pytest.mark.slow
def test_batches_are_read_from_the_middle_of_an_object_store(s3):
    writer = ListWriter(open_store(s3.url("work/"), create=True), "list", may_inline=False)
    for start in range(0, 600_000, 200_000):
        writer.extend(ColumnBatch.of(["n"], [pa.arange(start, start + 200_000)]))
    assert list(writer.finish().between(450_000, 450_002)) == [[{"n": 450_000}, {"n": 450_001}]]


@pytest.mark.slow
def test_many_groups_of_json_lines_are_summed_in_duckdb(tmp_path):
    items = [{"k": f"k{n % 40_000}", "price": n % 97 / 4 if n % 3 else n % 5} for n in range(90_000)]
    config = {"group_by": {"k": "k"}, "metrics": {"n": "count()", "all": "sum(price * 3)", "mean": "avg(price)"}}
    with as_columns(8), patch.object(typed, "_finished", wraps=typed._finished) as finished:
        found = run_stage("aggregate", config, items=stored_list(tmp_path, items, per_segment=30_000))
    assert finished.called
    assert encode(found) == encode(run_stage("aggregate", config, items=items))


@pytest.mark.parametrize("seed", range(10))
def test_a_list_of_both_kinds_of_part_is_read_from_anywhere(seed, tmp_path):
    random, store = Random(seed), open_store(str(tmp_path), create=True)
    writer, items = ListWriter(store, "list", may_inline=False), []
    for number in range(8):
        values = [random.choice([1, 2.5, "é\n", None, [1]][: random.randint(1, 5)]) for _ in range(random.randrange(9))]
        items += (block := [{"a": value} for value in values])
        writer.extend(ColumnBatch.of(["a"], [arrays.array_of(values)]) if number % 3 != seed % 3 else block)
    stored = writer.finish()
    start, stop = sorted(random.choices(range(len(items) + 1), k=2))
    assert [item for block in stored.between(start, stop) for item in block] == items[start:stop]
    stored.copy_to(copy := io.BytesIO())
    assert copy.getvalue() == encode_lines(items)
    assert (stored.exceeds(len(copy.getvalue()) - 1), stored.exceeds(len(copy.getvalue()))) == (True, False)

    segment = next(segment for segment in stored.segments if segment.frame_bytes)
    assert dict(segment.files()) == {segment.key: (tmp_path / segment.key).stat().st_size}
    os.truncate(tmp_path / segment.key, random.randrange(segment.frame_bytes))
    with pytest.raises(StoreError, match="cut short"):
        list(StoredList(store, [segment]))
