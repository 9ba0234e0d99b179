// Records with what became of each, as a table with pages.

import { h } from "./dom.js";
import { counted, number, sum } from "./format.js";
import { logLink } from "./logs.js";
import { change, loaded, state } from "./state.js";
import { badge, pending, table } from "./widgets.js";

export const PAGE = 10;
const PREPOSITIONS = { succeeded: " after ", failed: " in ", filtered: " by " };

/** A stage shows the records of one outcome at a time. */
export const openOutcome = (path) => state.panels.get(`${path}/records`)?.outcome;

export function toggleOutcome(path, outcome) {
  if (openOutcome(path) === outcome) state.panels.delete(`${path}/records`);
  else state.panels.set(`${path}/records`, { outcome });
  change({});
}

export function withOutcome({ task_id, status }, path) {
  const panel = state.panels.get(`${path}/records`);
  if (!panel) return null;
  const { outcome } = panel;
  const unprocessed = status.total - sum(Object.values(status.counts));
  const count = { ...status.counts, unprocessed, removed: status.removed }[outcome];
  if (count <= 0) {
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
  return h("div", { class: "panel" }, tableOf(page.records), h("div", { class: "toolbar" }, pager(panel, page), tools));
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
    !isOfGroup && outcomeOf(record),
    h("code", { class: "clamped" }, record.item),
    hasDetails && details(record, isOfGroup),
  ];
  const last = isOfGroup ? "Message" : "Error or result";
  const columns = ["Record", !isOfGroup && "Outcome", "Item", hasDetails && last];
  const shown = (cells) => cells.filter((_, position) => columns[position]);
  const kinds = `outcomes${isOfGroup ? " of-group" : ""}${hasDetails ? " with-details" : ""}`;
  return table(kinds, label, shown(columns), records.map(row).map(shown));
}

const viewOf = (record) => state.run.stages.find(({ status }) => status.id === record.of);

function outcomeOf({ outcome, stage, of, is_removal, is_edited }) {
  const preposition = stage && stage !== of && PREPOSITIONS[outcome];
  return [
    badge(outcome),
    is_removal ? `removal ${outcome}` : is_edited ? `${outcome}, row edited since` : outcome,
    preposition && [h("span", { class: "muted" }, preposition), stage],
    outcome === "skipped" && h("span", { class: "muted" }, ", as an earlier run has done it"),
  ];
}

function details(record, isOfGroup) {
  const { index, outcome, type, message, result, path, line, location, range_number } = record;
  const place = path ? `${path}, line ${line}` : location;
  const first = record.first_nested_failure;
  return [
    result != null && h("code", { class: "clamped" }, result),
    message != null && [
      logLink(viewOf(record)?.ranges_task, `Log of record ${index}`, `/mapped/${range_number}`),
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

function pager(panel, { offset, total, records }) {
  const last = lastOffset(total);
  const turn = (label, sign, wanted) => {
    const target = Math.min(Math.max(wanted, 0), last);
    const onclick = () => {
      panel.offset = target;
      change({});
    };
    // A button that is really disabled would drop the focus.
    return h("button", { class: "quiet", "aria-label": label, "aria-disabled": target === offset, onclick }, sign);
  };
  const shown = `${number(offset + 1)}–${number(offset + records.length)} of ${number(total)}`;
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    last > 0 && [turn("First page", "«", 0), turn("Previous page", "‹", offset - PAGE)],
    h("span", { class: "muted" }, records.length > 0 ? shown : "They appear at the next checkpoint."),
    last > 0 && [turn("Next page", "›", offset + PAGE), turn("Last page", "»", last)],
  );
}
