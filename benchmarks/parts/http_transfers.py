"""A large download and upload, whose peak memory must not follow the size of the file, and the download's speed."""

from collections.abc import Callable, Iterator

from benchmarks import http_server
from benchmarks.harness import Bench, Command, Row, call, faster, ours, row
from benchmarks.pipelines import stage

_MORE_MB = 20
"""What the peak may grow by, from a file of a sixteenth of the size."""


def _compared(bench: Bench, verb: str, contenders: Callable[[int], tuple[Command, Command]]) -> Iterator[Row]:
    size = bench.size(1024)
    us, them = bench.race(*contenders(size), repeat=2)
    [small] = bench.measure(contenders(max(size // 16, 1))[0], repeat=1)
    growth = (us.mb or 0) - (small.mb or 0)
    note = f"{growth:+.0f} MB of memory over a file of a sixteenth of the size"
    yield row(f"{verb} {size:,} MB", us, "requests", them, "flat memory", growth < _MORE_MB, note)
    if verb == "Download":
        yield faster(f"{verb} {size:,} MB, start-up included", us, "requests", them, 1)


def download(bench: Bench) -> Iterator[Row]:
    def contenders(mb: int) -> tuple[Command, Command]:
        url = f"{bench.server(http_server.started)}/download?mb={mb}"
        get = stage("get", "http_request", url=url, save_to="file.bin")
        pipeline = {"stages": [get], "result": "{{floor(stages.get.output.body.size / 1048576)}}"}
        return ours(pipeline), call("peers.transfers:download", url)

    return _compared(bench, "Download", contenders)


def upload(bench: Bench) -> Iterator[Row]:
    def contenders(mb: int) -> tuple[Command, Command]:
        url, path = f"{bench.server(http_server.started)}/upload", bench.folder() / "file.bin"
        with path.open("wb") as file:
            file.truncate(mb << 20)
        put = stage("put", "http_request", url=url, files={"file": str(path)})
        pipeline = {"stages": [put], "result": "{{stages.put.output.body.mb}}"}
        return ours(pipeline), call("peers.transfers:upload", url, path)

    return _compared(bench, "Upload", contenders)


CASES = {"download": download, "upload": upload}
