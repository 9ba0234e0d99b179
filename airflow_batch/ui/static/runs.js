// A DAG's Batch tab: its runs over time, and the history of a key.

import { followAddress, readAddress, writeAddress } from "./address.js";
import { h, patch } from "./dom.js";
import { bytes, counted, duration, moment, number } from "./format.js";
import { sendingLink } from "./links.js";
import { PAGE, details, outcomeOf, pager } from "./records.js";
import { change, loaded, renewEvery, state } from "./state.js";
import { followTheme } from "./theme.js";
import { failures, runLink, stateOf, trend } from "./trend.js";
import { icon, pending, table } from "./widgets.js";

const LABEL = "The history of a key";
const runsPanel = {};
let historyPanel = {};

/** The address holds all that the page shows. */
function go(changes) {
  const address = readAddress();
  for (const [name, value] of Object.entries(changes)) value ? address.set(name, value) : address.delete(name);
  writeAddress(address);
  change({ address });
}

const whole = (name) => Math.max(parseInt(state.address.get(name)) || 0, 0);

function page() {
  const onlyFailed = state.address.has("failed");
  const data = loaded(runsPanel, `runs?offset=${whole("runs")}&limit=${PAGE}&failed=${onlyFailed}`, state.tick);
  if (!data) return h("p", { class: "notice" }, runsPanel.problem ?? "Loading…");
  if (data.count === 0 && !state.address.has("key") && data.runs.every(({ state }) => state === "succeeded")) {
    return h("p", { class: "notice" }, "No run of this DAG has records in the work store.");
  }
  const toggle = { class: "outline", "aria-pressed": onlyFailed, onclick: () => go({ failed: !onlyFailed, runs: 0 }) };
  return [
    h(
      "header",
      {},
      h(
        "div",
        {},
        h("h1", {}, `${counted(data.count, "stored run")}, ${bytes(data.size)}`),
        data.watermark != null && h("p", { class: "muted" }, "The watermark is at ", h("code", {}, data.watermark)),
      ),
      h("button", toggle, icon("filtered"), "Only failures"),
    ),
    (data.has_keys || state.address.has("key")) && history(),
    data.plot.length > 0 && plot(data.plot),
    runTable(data),
  ];
}

function plot(runs) {
  const peak = Math.max(...runs.map((run) => run.records));
  const kinds = { done: "done", skipped: runs.some((run) => run.skipped > 0) && "skipped", failed: "failed" };
  const legend = Object.entries(kinds).map(([kind, text]) => text && h("li", { class: kind }, text));
  const times = [runs.at(-1), runs.length > 1 && runs[0]].map((run) => run && h("span", {}, moment(run.started_at)));
  return h(
    "section",
    { class: "over-time" },
    h("div", { class: "toolbar" }, h("span", { class: "muted" }, counted(peak, "record")), h("ul", { class: "legend" }, legend)),
    trend(null, runs, "Records of each run over time"),
    h("div", { class: "toolbar muted", key: "times" }, times),
  );
}

function runTable(data) {
  const hasChanges = data.runs.some((run) => run.changes);
  const hasWatermark = data.runs.some((run) => run.watermark);
  const columns = ["Run", "State", "Records", "Failed", hasChanges && "Changes", "Took", hasWatermark && "Watermark", "Stored"];
  const row = (run) => [
    [runLink(null, run, moment(run.started_at)), h("div", { class: "muted id" }, run.run_id)],
    [stateOf(run.state), run.error && h("div", { class: "muted why" }, run.error)],
    run.records == null ? h("span", { class: "muted" }, "none stored") : number(run.records),
    run.records != null && failures(run.failed),
    run.changes && changesOf(run),
    run.seconds != null && duration(run.seconds),
    run.watermark && h("div", { class: "muted why" }, run.watermark),
    run.records != null && bytes(run.size),
  ];
  const shown = (cells) => cells.filter((_, position) => columns[position]);
  const turn = (offset) => go({ runs: offset });
  return h(
    "div",
    { class: "panel" },
    data.runs.length > 0 && table("runs", "Runs", shown(columns), data.runs.map(row).map(shown)),
    h("div", { class: "toolbar" }, pager(turn, data, data.runs.length, "There is no such run.")),
  );
}

function changesOf({ changes, skipped }) {
  const counts = Object.entries({ ...changes, skipped }).filter(([, count]) => count > 0);
  return counts.map(([name, count]) => `${number(count)}\u00a0${name}`).join(", ");
}

function history() {
  const key = state.address.get("key") ?? "";
  const onsubmit = (event) => {
    event.preventDefault();
    go({ key: event.target.key.value.trim(), events: 0, skipped: false });
  };
  const input = { name: "key", type: "search", placeholder: LABEL, "aria-label": LABEL, maxlength: 1000, value: key };
  if (historyPanel.key !== key) historyPanel = { key };
  return h(
    "section",
    { class: "search", role: "search" },
    h("form", { onsubmit }, h("input", input), h("button", { class: "outline" }, icon("search"), "Find")),
    key !== "" && events(key),
  );
}

function events(key) {
  const skipped = state.address.has("skipped");
  const query = new URLSearchParams({ key, offset: whole("events"), limit: PAGE, skipped });
  const [latest] = runsPanel.data.plot;
  const data = loaded(historyPanel, `history?${query}`, `${latest?.run_id} ${latest?.state} ${latest?.failed}`);
  if (!data) return pending(historyPanel);
  const row = (record) => [
    [runLink(null, record.run, moment(record.run.started_at), { find: key }), h("div", { class: "muted" }, record.of)],
    outcomeOf(record),
    h("code", { class: "clamped" }, record.item),
    details(record),
  ];
  const sent = ([loop, sending]) =>
    h("p", {}, sending.is_removal ? "Removed by " : "Last sent by ", h("b", {}, loop), " on ", sendingLink(sending, { find: key }));
  const none = data.may_be_skipped ? "No stored run has run that key." : "No stored run has that key.";
  const more = { class: "quiet", "aria-pressed": skipped, onclick: () => go({ skipped: !skipped, events: 0 }) };
  const columns = ["Run", "Outcome", "Item", "Error or result"];
  return [
    h("div", { role: "status" }, Object.entries(data.last_sent).map(sent)),
    h(
      "div",
      { class: "panel" },
      data.records.length > 0 && table("outcomes with-details of-runs", "History", columns, data.records.map(row)),
      h(
        "div",
        { class: "toolbar" },
        pager((offset) => go({ events: offset }), data, data.records.length, none),
        (data.may_be_skipped || skipped) && h("button", more, "With the runs that skipped it"),
      ),
    ),
  ];
}

followTheme();
renewEvery(() => patch(document.querySelector("main"), h("main", {}, page()).children));
followAddress((address) => change({ address }));
