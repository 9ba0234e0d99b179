"""What a record is told whose call has failed in an outage, and could not safely be made again."""

from tests.support.http_server import HttpServer
from tests.support.running import loop, report, run, stage


def test_a_post_that_may_have_arrived_says_how_the_loop_could_pause(tmp_path):
    with HttpServer() as server:
        server.script("/", {}, 502, 400)
        post = stage("post", "http_request", {"url": f"{server.url}/", "method": "POST"})
        run({"stages": loop(post, max_failed_records=-1)}, tmp_path, {"items": [1, 2, 3]})
    lost, refused = (failure["message"] for failure in report(tmp_path)["failures"])
    assert "may have arrived, so it was not sent again. With an Idempotency-Key header or a `retry`" in lost
    assert ("may have arrived" in refused, len(server.seen)) == (False, 3)
