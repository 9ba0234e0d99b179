// Records with what became of each, as a table with pages.

import { h } from "./dom.js";
import { counted, number, sum } from "./format.js";
import { logLink, sendingLink } from "./links.js";
import { change, keepInAddress, loaded, state } from "./state.js";
import { badge, pending, table } from "./widgets.js";

export const PAGE = 10;
const PREPOSITIONS = { succeeded: " after ", failed: " in ", filtered: " by " };

/** A stage shows the records of one outcome at a time. */
export const openOutcome = (path) => state.panels.get(`${path}/records`)?.outcome;

export function toggleOutcome(path, outcome) {
  if (openOutcome(path) === outcome) state.panels.delete(`${path}/records`);
  else state.panels.set(`${path}/records`, { outcome });
  keepInAddress();
  change({});
}

export function withOutcome({ task_id, status }, path) {
  const panel = state.panels.get(`${path}/records`);
  if (!panel) return null;
  const { outcome } = panel;
  const unprocessed = status.total - sum(Object.values(status.counts));
  const count = { ...status.counts, unprocessed, ...status.changes }[outcome];
  if (!(count > 0)) {
    state.panels.delete(`${path}/records`); // The count that would close it is no longer a button.
    return null;
  }
  const label = `${outcome[0].toUpperCase()}${outcome.slice(1)} records of ${task_id}`;
  return pages(panel, `${path}/records?outcome=${outcome}`, status, count, (records) => recordTable(label, records));
}

/** The page of `count` records that the panel is turned to, with a pager and any further `tools`. */
export function pages(panel, url, status, count, tableOf, tools = null) {
  const offset = Math.min(panel.offset ?? 0, lastOffset(count));
  // Records are counted a moment before they are committed, so the count alone does not tell when to look again.
  const isBehind = status.state === "running" && panel.data?.total !== count;
  const version = `${state.run.version} ${status.state} ${count} ${isBehind && status.plot_seconds}`;
  const page = loaded(panel, `${url}&offset=${offset}&limit=${PAGE}`, version);
  if (!page) return pending(panel);
  const turn = (target) => {
    panel.offset = target;
    keepInAddress({ replaces: true });
    change({});
  };
  const turner = pager(turn, page, page.records.length, "They appear at the next checkpoint.");
  return h("div", { class: "panel" }, tableOf(page.records), h("div", { class: "toolbar" }, turner, tools));
}

/** In a group of errors, the outcome and the stage go without saying. A search has records of several stages. */
export function recordTable(label, records, { isOfGroup = false, namesStages = false } = {}) {
  const hasDetails = records.some((record) => (record.message ?? record.result ?? record.first_nested_failure) != null);
  const row = (record) => [
    [
      number(record.index),
      namesStages && h("div", { class: "muted" }, `of ${viewOf(record)?.task_id ?? record.of}`),
      record.inner && h("div", { class: "muted" }, `${record.inner.map(number).join(" › ")} in ${record.loop}`),
    ],
    !isOfGroup && (record.way ? wayOf(record) : outcomeOf(record)),
    h("code", { class: "clamped" }, record.item),
    hasDetails && details(record, isOfGroup),
  ];
  const last = isOfGroup ? "Message" : "Error or result";
  const columns = ["Record", !isOfGroup && "Outcome", "Item", hasDetails && last];
  const shown = (cells) => cells.filter((_, position) => columns[position]);
  const kinds = `outcomes${isOfGroup ? " of-group" : ""}${hasDetails ? " with-details" : ""}${namesStages ? " with-ways" : ""}`;
  return table(kinds, label, shown(columns), records.map(row).map(shown));
}

const viewOf = (record) => state.run?.stages.find(({ status }) => status.id === record.of);

export function outcomeOf({ outcome, stage, ran, of, change, is_removal, is_edited, last_sent }) {
  const preposition = stage && stage !== of && PREPOSITIONS[outcome];
  const muted = (...content) => h("span", { class: "muted" }, content);
  const reason = last_sent ? [", last sent ", sendingLink(last_sent)] : ", as an earlier run has done it";
  return [
    badge(outcome),
    is_removal ? `removal ${outcome}` : is_edited ? `${outcome}, row edited since` : outcome,
    preposition && [muted(preposition), ran?.join(", ") ?? stage],
    ran?.length === 0 && muted(", and no stage was due"),
    change && !is_removal && muted(` (${change})`),
    outcome === "skipped" && muted(reason),
  ];
}

/** What each stage made of a record, in order. All that a reader has done with a success is to read it. */
function wayOf({ way }) {
  const step = (record) => {
    const view = viewOf(record);
    const isRead = record.outcome === "succeeded" && view && view.component !== "foreach";
    const where = h("div", { class: "muted" }, `${view?.task_id ?? record.of}, record ${number(record.index)}`);
    return h("li", {}, isRead ? [badge("succeeded"), "read"] : outcomeOf(record), where);
  };
  return h("ol", { class: "way", "aria-label": "Its way through the run" }, way.map(step));
}

/** A run of one task has no task for each range. */
function logOf(record) {
  const { ranges_task, log } = viewOf(record) ?? {};
  const label = `Log of record ${record.index}`;
  return ranges_task ? logLink(ranges_task, label, `/mapped/${record.range_number}`) : logLink(log, label);
}

export function details(record, isOfGroup = false) {
  const { outcome, type, message, result, path, line, location } = record;
  const place = path ? `${path}, line ${line}` : location;
  const first = record.first_nested_failure;
  return [
    result != null && h("code", { class: "clamped" }, result),
    message != null && [
      logOf(record),
      h(
        "div",
        { class: "clamped" },
        outcome === "unprocessed" && h("span", { class: "muted" }, "Its last error was "),
        !isOfGroup && [h("b", {}, type), ": "],
        message,
        place && h("div", { class: "muted" }, place),
      ),
      record.log && h("details", {}, h("summary", {}, "Log"), h("pre", {}, record.log)),
    ],
    first &&
      h(
        "div",
        { class: "clamped" },
        h("b", { class: "count" }, counted(record.nested_failures, "nested failure")),
        `, first in ${first.stage}: ${first.message}`,
      ),
  ];
}

const lastOffset = (total) => Math.max(Math.ceil(total / PAGE) - 1, 0) * PAGE;

/** `count` entries are on the page. `turnTo` is given the offset of another. */
export function pager(turnTo, { offset, total }, count, ifNone) {
  const last = lastOffset(total);
  const turn = (label, sign, wanted) => {
    const target = Math.min(Math.max(wanted, 0), last);
    const onclick = () => turnTo(target);
    // A button that is really disabled would drop the focus.
    return h("button", { class: "quiet", "aria-label": label, "aria-disabled": target === offset, onclick }, sign);
  };
  const shown = `${number(offset + 1)}–${number(offset + count)} of ${number(total)}`;
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    last > 0 && [turn("First page", "«", 0), turn("Previous page", "‹", offset - PAGE)],
    h("span", { class: "muted" }, count > 0 ? shown : ifNone),
    last > 0 && [turn("Next page", "›", offset + PAGE), turn("Last page", "»", last)],
  );
}
