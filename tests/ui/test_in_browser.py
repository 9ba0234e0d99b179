"""The page in Chromium, in both themes and at a phone's width, over the stand-in for Airflow."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.running import loop, python, stage
from tests.ui import scenes
from tests.ui.conftest import PATIENCE

pytestmark = pytest.mark.slow

HTML = "<img src=x onerror=document.title='run'>"
SHOP = """
def charge(order):
    if order["n"] % 20 == 3:
        raise ValueError(f"card {order['n']} declined")
    if order["n"] == 50:
        raise ValueError("postcode is missing")
    return f"receipt-{order['n']}"
"""
BODY = [
    stage("paid", "filter", {"condition": "record.value.n % 100 != 7"}),
    stage("charge", "python", {"callable": "browser_shop:charge"}),
]
ORDERS = [{"id": f"SO-{n:04}", "n": n, "note": HTML + "x" * 60} for n in range(300)]
ILLEGIBLE = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (byte) => (byte <= 10 ? byte / 3294 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return [...document.querySelectorAll("main *")].filter((element) => {
    if (!hasText(element) || !element.checkVisibility()) return false;
    const behind = [];
    for (let each = element; each; each = each.parentElement) behind.unshift(getComputedStyle(each).backgroundColor);
    const [back, text] = [luminance(behind), luminance([getComputedStyle(element).color])];
    return Math.max(back / text, text / back) < 4.5;
  }).map((element) => element.textContent);
}"""
TOO_WIDE = """() =>
  [document.documentElement, ...document.querySelectorAll(".scroller:has(.outcomes), .toolbar, dialog")]
  .filter((element) => element.scrollWidth > element.clientWidth + 1).map((element) => element.className)"""


class Screen:
    def __init__(self, page, url):
        self.page, self.url, self.faults = page, url, []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: self.faults.append(error))

    def open(self):
        self.page.goto(self.url)
        return self.page

    def find(self, text):
        self.page.get_by_role("searchbox").fill(text)
        self.page.keyboard.press("Enter")
        return self.page.get_by_role("search")

    def check(self):
        """All text has the contrast that WCAG asks for, nothing needs scrolling sideways, and no record became HTML."""
        assert (self.page.evaluate(ILLEGIBLE), self.page.evaluate(TOO_WIDE)) == ([], [])
        assert (self.faults, self.page.locator("main img").count()) == ([], 0)


@pytest.fixture(params=[("light", 1100), ("dark", 360)], ids=lambda each: "{}-{}".format(*each))
def screen(request, browser, tab_url):
    theme, width = request.param
    with browser.new_context(viewport={"width": width, "height": 800}, color_scheme=theme) as context:
        yield Screen(context.new_page(), tab_url)


def charge(tab, **config):
    tab.run(loop(*BODY, max_failed_records=-1, **config), {"items": ORDERS}, {"browser_shop.py": SHOP})


def test_records_are_found_and_counts_open_them(tab, screen):
    charge(tab)
    page = screen.open()
    expect(screen.find("so-0283").get_by_role("row").last).to_contain_text("failed in charge")
    expect(page.get_by_role("search")).to_contain_text("ValueError: card 283 declinedbrowser_shop.py, line 4")
    expect(screen.find("so-0207").get_by_role("row").last).to_contain_text("filtered by paid")
    expect(screen.find("nothing")).to_contain_text("No record found among 300.")
    found = screen.find("29")
    expect(found.get_by_role("row").nth(1)).to_contain_text("receipt-29")
    found.get_by_role("button", name="Find more").click()
    expect(found).to_contain_text("13 records found among 300.")

    page.get_by_role("button", name="281 succeeded").click()
    page.get_by_role("button", name="Last page").click()
    expect(page.get_by_role("region", name="Succeeded records of each")).to_contain_text("receipt-299")
    page.get_by_role("button", name="3 filtered").click()
    expect(page.get_by_role("region", name="Filtered records of each").get_by_role("row")).to_have_count(4)

    expect(page.get_by_role("button", name="15 ValueError in charge card 3 declined")).to_be_visible()
    page.get_by_role("button", name="1 ValueError in charge postcode is missing").click()
    expect(page.get_by_role("region", name="Failed records", exact=True).get_by_role("row")).to_have_count(2)
    expect(page.get_by_role("link", name="Log of record 50")).to_have_attribute(
        "href", "/dags/test/runs/test/tasks/each.ranges/mapped/0"
    )
    screen.check()


def test_a_text_search_shows_its_progress_and_stops(tab, screen, limits):
    limits(search_step_seconds=-1000)
    charge(tab, block_size=100)
    page, held = screen.open(), []
    page.route("**/search?*cursor=each*", lambda route: held.append(route))
    found = screen.find("SO-0299")
    expect(found.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "33")
    expect(found).to_contain_text("Searching… No record found so far, in 100 of 300.")
    screen.check()
    found.get_by_role("button", name="Stop").click()
    expect(found.get_by_role("progressbar")).to_have_count(0)
    expect(found.get_by_role("button", name="Find more")).to_be_focused()
    assert len(held) == 1
    page.unroute_all()
    page.keyboard.press("Enter")
    expect(found).to_contain_text("1 record found among 300.")


def test_what_holds_a_run_up_is_said(tab, screen):
    tab.run(loop(*BODY), {"items": HTML}, schema={"properties": {"items": {"type": "array"}}})
    page = screen.open()
    expect(page.get_by_role("heading", level=1)).to_have_text("This run did not start")
    expect(page.locator(".error")).to_contain_text("The input does not suit")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    screen.check()

    charge(tab)
    tab.state, tab.dag["is_paused"] = "success", True
    screen.open().get_by_role("button", name="Retry failed records").click()
    expect(page.get_by_role("dialog")).to_contain_text("the retry will wait until you unpause it")
    screen.check()
    tab.set("queued", dict.fromkeys(["each.split", "each", "result"]))
    expect(screen.open().get_by_role("heading", level=1)).to_have_text("Waiting, as the DAG is paused")
    expect(page.get_by_role("button", name="16 failed")).to_be_visible()
    screen.check()


def test_a_key_and_what_a_loop_remembers(tab, screen):
    scenes.second_snapshot(tab)
    page = screen.open()
    found = screen.find("K1")
    expect(found).to_contain_text("skipped, last sent")
    expect(found.get_by_title("yesterday")).to_have_attribute("href", "/dags/test/runs/yesterday/plugin/batch")
    expect(found).to_contain_text("1 record found by key.")
    found.get_by_role("button", name="Search the text too").click()
    expect(found).to_contain_text("1 record found among 6.")
    page.get_by_role("button", name="3 skipped").click()
    expect(page.get_by_role("region", name="Skipped records of each").get_by_role("row")).to_have_count(4)
    page.get_by_role("button", name="1 changed").click()
    expect(page.get_by_role("region", name="Changed records of each")).to_contain_text("failed in send (changed)")
    page.get_by_role("button", name="1 added").click()
    expect(page.get_by_role("region", name="Added records of each")).to_contain_text("sent-K9")
    page.get_by_role("button", name="1 removed").click()
    expect(page.get_by_role("region", name="Removed records of each")).to_contain_text("removal succeeded")
    screen.check()


def test_a_search_shows_a_way_follows_the_run_and_is_in_the_address(tab, screen):
    scenes.two_loops(tab)
    page = screen.open()
    found = screen.find("SO-2")
    way = found.get_by_role("list", name="Its way through the run").get_by_role("listitem")
    expect(way).to_contain_text(["read", "succeeded after small", "failed in send"])
    page.get_by_role("button", name="1 failed").click()
    failed = page.get_by_role("region", name="Failed records of ship")
    expect(failed.get_by_role("link", name="Log of record 2")).to_have_attribute(
        "href", "/dags/test/runs/test/tasks/result"
    )
    screen.check()

    page.reload()
    expect(failed).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("SO-2")
    expect(screen.find('"qty": 0').get_by_role("row")).to_have_count(2)
    expect(found).to_contain_text("1 record found among")
    page.go_back()
    expect(found).to_contain_text("1 record found by key.")
    page.go_back()
    expect(failed).to_have_count(0)
    expect(page.get_by_role("searchbox")).to_have_value("SO-2")

    python("send", lambda order: "sent")
    tab.run_again()
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(way.last).to_contain_text("succeeded after send")


@pytest.mark.parametrize("screen", [("light", 1100)], indirect=True)
def test_a_call_that_hangs_says_for_how_long(tab, screen):
    with scenes.hanging_call(tab):
        expect(screen.open().get_by_role("list", name="Running ranges")).to_contain_text(
            re.compile(r"in call for \d+ s")
        )
        screen.check()


def test_the_batch_page_leads_to_what_needs_attention(tab, screen):
    scenes.many_pipelines(tab)
    page = screen.page
    page.goto(screen.url.partition("dags/")[0])
    expect(page.get_by_role("heading", level=1)).to_have_text("2 of 4 pipelines need attention")
    rows = page.get_by_role("row")
    expect(rows).to_contain_text(["Pipeline", "broken", "test", "healthy", "idle"])
    expect(rows.nth(2)).to_contain_text("postcode is missing")
    expect(rows.nth(2).get_by_role("link").first).to_have_attribute("href", "/dags/test/plugin/batch-runs")
    expect(rows.nth(3)).to_contain_text(scenes.HTML)
    screen.check()
    page.keyboard.press("Tab")
    page.keyboard.type("HEAL")
    page.reload()
    expect(rows).to_have_count(2)
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="healthy", exact=True)).to_be_focused()


def test_the_tab_of_a_dag_lists_runs_and_tells_a_keys_history(tab, screen):
    scenes.second_snapshot(tab)
    for run_id in ("cleaned", "yesterday", "test"):
        tab.lists(run_id, start_date="2020-01-01T00:00:00Z")
    page = screen.page
    page.goto(screen.url.partition("runs/")[0])
    runs = page.get_by_role("region", name="Runs").get_by_role("row")
    expect(runs).to_contain_text(["Run", "1 added, 1 changed, 1 removed, 3 skipped", "5 added", "none stored"])
    expect(page.get_by_role("group", name="Records of each run over time").get_by_role("link")).to_have_count(2)
    page.get_by_role("button", name="Only failures").press("Enter")
    expect(runs).to_have_count(2)

    events = screen.find("K4").get_by_role("row")
    expect(events).to_contain_text(["Run", "removal succeeded", "succeeded after send (added)"])
    expect(page.get_by_role("status")).to_contain_text("Removed by each")
    screen.check()
    expect(screen.find("K1").get_by_role("row")).to_have_count(2)
    page.get_by_role("button", name="With the runs that skipped it").click()
    expect(events).to_contain_text(["Run", "skipped", "succeeded"])
    page.reload()
    expect(events).to_have_count(3)
    expect(screen.find(HTML)).to_contain_text("No stored run has run that key.")
    screen.check()


def test_nested_failures_a_load_and_an_outage(tab, screen):
    scenes.nested_failures(tab)
    page = screen.open()
    heading = page.get_by_role("heading", level=1)
    expect(heading).to_have_text("Succeeded, with 2 nested failures")
    expect(page.get_by_text("The watermark stays where it is")).to_be_visible()
    page.get_by_role("button", name="2 ValueError in ship").click()
    expect(page.get_by_role("region", name="Failures within records")).to_contain_text("2 in lines")
    expect(screen.find("L4")).to_contain_text("2 nested failures, first in ship: postcode is missing")
    screen.check()

    scenes.refused_rows(tab)
    screen.open().get_by_role("button", name="1 failed").click()
    expect(page.get_by_role("region", name="Failed records of load")).to_contain_text("-777")
    expect(page.get_by_role("button", name="5 succeeded")).to_have_count(0)
    screen.check()

    with scenes.outage(tab):
        screen.open()
        expect(heading).to_have_text("Paused for an outage in each")
        expect(page.get_by_role("status")).to_contain_text("connection refused")
        screen.check()


def test_a_budget_and_a_shared_rate(tab, screen):
    with scenes.shared_rate(tab):
        page = screen.open()
        expect(page.get_by_role("status")).to_contain_text("'send' is waiting for the shared rate 'vendor': 20/s")
        expect(page.get_by_text("pay has spent 12.5 of 25")).to_be_visible()
        screen.check()
    tab.set("failed", {"each": "failed", "result": "failed"})
    expect(screen.open().get_by_text("pay has spent 25 of 25")).to_be_visible()
    expect(page.get_by_role("status")).to_have_count(0)
    screen.check()
