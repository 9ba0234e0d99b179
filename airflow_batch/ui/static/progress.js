// How far a loop or a reader is.

import { h } from "./dom.js";
import { duration, number, percent, rate, sum } from "./format.js";
import { logHref, openInAirflow } from "./links.js";
import { openOutcome, toggleOutcome } from "./records.js";

const OUTCOMES = ["succeeded", "failed", "filtered", "skipped"];
const MOST_RANGES = 16;
const SLOW_SECONDS = 5;

export function progress({ status, ranges_task }, path) {
  const done = sum(Object.values(status.counts));
  const counts = h("div", { class: "counts" }, bar(status, done), legend(status, done, path));
  return [
    h("div", { class: "progress" }, counts, pace(status)),
    status.running.length > 0 && ranges(status.running, ranges_task),
  ];
}

/** How much of its budget a stage of the loop has spent. */
export function budget([stage, { spent, limit, counts_calls }]) {
  const amount = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 12 });
  const share = limit > 0 ? Math.min(spent / limit, 1) : 1;
  const fill = h("span", { class: share < 1 ? "running" : "filtered", style: { width: `${100 * share}%` } });
  return h(
    "p",
    { class: "budget", key: `budget ${stage}` },
    h("span", { class: "bar", "aria-hidden": "true" }, spent > 0 && fill),
    h("span", {}, `${stage} has spent `, h("b", {}, amount(spent)), ` of ${amount(limit)}`, counts_calls && " calls"),
  );
}

function bar({ id, counts, fraction }, done) {
  const props = { class: "bar", role: "progressbar", "aria-label": id, "aria-valuenow": parseInt(percent(fraction)) };
  const part = (outcome) =>
    h("span", { class: outcome, style: { width: `${(100 * fraction * counts[outcome]) / done}%` } });
  return h("div", props, OUTCOMES.filter((outcome) => counts[outcome]).map(part));
}

function legend({ counts, changes, total, state, fraction, is_ranged }, done, path) {
  const entry = (outcome, count, label = outcome) => {
    const text = [h("b", {}, number(count)), ` ${label}`];
    const button = { "aria-expanded": openOutcome(path) === outcome, onclick: () => toggleOutcome(path, outcome) };
    // A load keeps only the rows that were refused.
    const opens = count > 0 && (is_ranged || outcome === "failed");
    const props = { key: outcome, class: count ? outcome : `${outcome} none` };
    return h("li", props, opens ? h("button", button, text) : text);
  };
  const isUnderWay = state === "running" || state === "waiting";
  const outcomes = h(
    "ul",
    { class: "legend" },
    OUTCOMES.map((outcome) => (outcome !== "skipped" || counts.skipped > 0) && entry(outcome, counts[outcome])),
    total > done && entry("unprocessed", total - done, isUnderWay ? "remaining" : "unprocessed"),
    (total != null || is_ranged) &&
      h("li", { class: "total" }, total == null ? percent(fraction) : `${percent(fraction)} of ${number(total)}`),
  );
  const ofChanges = Object.entries(changes ?? {}).map(([change, count]) => entry(change, count));
  return [outcomes, changes && h("ul", { class: "legend changes" }, h("li", { class: "muted" }, "Changes:"), ofChanges)];
}

function pace({ state, plot, plot_seconds, per_second, seconds_left, running, fraction, is_ranged, pause }) {
  let time = plot.length > 0 && `in ${duration(plot_seconds)}`;
  if (state === "running") {
    if (pause) time = "paused";
    else if (seconds_left != null) time = `${duration(seconds_left)} left`;
    else if (is_ranged && running.length === 0) time = fraction < 1 ? "waiting for a task" : "finishing";
  }
  const hasRate = per_second > 0 && (state !== "running" || running.length > 0 || !is_ranged);
  return h(
    "div",
    { class: `pace ${state}`, key: "pace" },
    plot.length > 1 && sparkline(plot),
    h(
      "div",
      { class: "figures" },
      hasRate && h("div", { class: "rate" }, h("b", {}, rate(per_second)), " records/s"),
      h("div", { class: "time" }, time),
    ),
  );
}

function sparkline(rates) {
  const peak = Math.max(...rates);
  const point = (value, index) => `${(100 * index) / (rates.length - 1)},${30 - (27 * value) / (peak || 1)}`;
  const line = `M${rates.map(point).join("L")}`;
  const label = `Records per second over time, at most ${rate(peak)}`;
  return h(
    "span",
    { class: "plot", role: "img", "aria-label": label, title: label },
    h(
      "svg",
      { viewBox: "0 0 100 31", preserveAspectRatio: "none" },
      h("path", { class: "area", d: `${line}V31H0Z` }),
      h("path", { class: "line", d: line }),
    ),
  );
}

function ranges(running, task) {
  const link = (range) => task && { href: logHref(task, `/mapped/${range}`), onclick: openInAirflow, title: "Its log" };
  const row = ({ number: range, label, fraction, current_index, current_item, current_stage, current_seconds }) =>
    h(
      "li",
      { key: label },
      h(task ? "a" : "span", { class: "label", ...link(range) }, label),
      h("span", { class: "bar" }, h("span", { class: "running", style: { width: `${100 * fraction}%` } })),
      h(
        "span",
        { class: "muted" },
        current_index == null ? percent(fraction) : `at record ${number(current_index)}`,
        current_stage && `, in ${current_stage}`,
        current_seconds >= SLOW_SECONDS && h("b", {}, ` for ${duration(current_seconds)}`),
      ),
      h("code", { title: current_item }, current_item),
    );
  return h(
    "ul",
    { class: "ranges", "aria-label": "Running ranges" },
    running.slice(0, MOST_RANGES).map(row),
    running.length > MOST_RANGES && h("li", { class: "muted" }, `and ${running.length - MOST_RANGES} more`),
  );
}
