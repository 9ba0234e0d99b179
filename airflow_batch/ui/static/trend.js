// Runs side by side: their states in words, and a plot of their records.

import { h } from "./dom.js";
import { counted, moment, number } from "./format.js";
import { link, runHref } from "./links.js";
import { badge } from "./widgets.js";

const STATES = {
  succeeded: ["succeeded", "Succeeded"],
  partial: ["partial", "Failed records"],
  failed: ["failed", "Failed"],
  cut_off: ["failed", "Cut off"],
  running: ["running", "Running"],
  queued: ["waiting", "Queued"],
  unfinished: ["waiting", "Unfinished"],
};

export const stateOf = (state) => h("span", { class: "run-state" }, badge(STATES[state][0]), STATES[state][1]);

/** A run of the command line has no tab. */
export const runLink = (dagId, run, content, parameters) =>
  run.has_tab ? link(runHref(dagId, run.run_id, parameters), { title: run.run_id }, content) : content;

export const failures = (count) => (count > 0 ? h("b", { class: "count" }, number(count)) : "0");

/** A bar for each run, the latest on the right. Its height is the run's records, of which the failed ones are red. */
export function trend(dagId, runs, label) {
  const peak = Math.max(...runs.map((run) => Math.max(run.records ?? 0, run.failed)), 1);
  const part = (name, count) => count > 0 && h("span", { class: name, style: { height: `${(100 * count) / peak}%` } });
  const bar = (run) => {
    const counts = run.records == null ? "" : `, ${counted(run.records, "record")}, ${number(run.failed)} failed`;
    const title = `${moment(run.started_at)}: ${STATES[run.state][1]}${counts}`;
    const rest = Math.max((run.records ?? 0) - run.failed, 0);
    const skipped = Math.min(run.skipped, rest);
    const parts = [part("failed", run.failed), part("done", rest - skipped), part("skipped", skipped)];
    const props = { key: run.run_id, class: `run ${STATES[run.state][0]}`, title };
    // The keyboard reaches each run through the list, so it need not stop at every bar.
    return run.has_tab
      ? link(runHref(dagId, run.run_id), { ...props, tabindex: -1, "aria-label": title }, parts)
      : h("span", props, parts);
  };
  return h("div", { class: "trend", role: "group", "aria-label": label }, runs.toReversed().map(bar));
}
