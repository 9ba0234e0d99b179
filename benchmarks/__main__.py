"""Runs airflow-batch and its peers on the same data, checks that they agree, and prints how they compare.

The exit status is 1 if a contender broke or they disagreed. A missed target is only reported.
"""

import argparse
import compileall
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import results
from benchmarks.harness import ROOT, Bench, BenchError
from dev.local_airflow import AirflowError


def main() -> int:
    parts = {part: import_module(f"benchmarks.parts.{part}").CASES for part in results.PARTS}
    names = [f"{part}.{case}" for part, cases in parts.items() for case in cases]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"Cases: {' '.join(names)}")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the start of a case's name, such as wide.read; default: all but huge")
    add("--scale", type=float, default=1, help="multiplies every size")
    add("--repeat", type=int, help="take the best of so many runs; default: 3, or 1 for very long cases")
    cache = Path(tempfile.gettempdir(), "airflow-batch-benchmarks")
    add("--data", type=Path, default=cache, metavar="DIR", help="for generated data and runs; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="merge the rows into this file, for `python -m benchmarks.report`")
    add("--verbose", action="store_true", help="print each contender's command line, and keep its folder")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if not any(name.startswith(part) for name in names)]:
        parser.error(f"no case starts with {unknown[0]!r}; --help lists them")
    if options.scale <= 0 or (options.repeat is not None and options.repeat < 1):
        parser.error("--scale and --repeat must be above 0")

    # An installed package has its bytecode, which a checkout lacks wherever PYTHONDONTWRITEBYTECODE is set.
    for package in ("airflow_batch", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)
    wanted = tuple(options.parts or (f"{part}." for part in parts if part not in results.ONLY_BY_NAME))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped.
    rows, broken = [], []
    for part, cases in parts.items():
        with Bench(options.data.absolute(), options.scale, options.repeat, options.verbose) as bench:
            for case, run in cases.items():
                if not (name := f"{part}.{case}").startswith(wanted):
                    continue
                print(f"{name}...", file=sys.stderr, flush=True)
                try:
                    found = [{"id": name, "scale": options.scale, **vars(row)} for row in run(bench)]
                except (BenchError, AirflowError) as error:
                    print(f"{name} broke: {error}", file=sys.stderr)
                    broken.append(name)
                    continue
                print("  " + " | ".join(results.cells(found[-1]).values()), file=sys.stderr)
                rows += found
                if options.json:
                    results.merge(options.json, found)
    if rows:
        print(results.table(rows))
    if broken:
        print(f"Broken: {' '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
