import { followAddress } from "./address.js";
import { h, patch } from "./dom.js";
import { errors } from "./errors.js";
import { header, syncDialog } from "./header.js";
import { logLink } from "./links.js";
import { preview } from "./preview.js";
import { budget, progress } from "./progress.js";
import { withOutcome } from "./records.js";
import { search, searchFor } from "./search.js";
import { isLive, openPanelsOfAddress, start, state } from "./state.js";
import { followTheme } from "./theme.js";
import { badge, opener, stateInWords } from "./widgets.js";

const PAUSED = "This DAG is paused, so Airflow starts none of this run's tasks until you unpause it.";

function page({ run, problem }) {
  const paused = run?.is_paused && isLive(run) && h("p", { class: "warning", role: "status" }, PAUSED);
  if (!run || (run.notice && !run.redrive && !run.error)) {
    return [paused, h("p", { class: "notice" }, problem ?? run?.notice)];
  }
  return [
    problem && h("p", { class: "problem", role: "alert" }, problem),
    header(run),
    paused,
    run.error && h("div", { class: "reason" }, h("p", { class: "error" }, run.error), logLink(run.log)),
    run.watermark && h("p", { class: "watermark muted" }, run.watermark),
    search(run),
    run.stages.length > 0 && h("div", { class: "stages" }, run.stages.map(stage)),
    result(run),
  ];
}

function stage(view) {
  const { task_id, component, status } = view;
  const path = `stages/${encodeURIComponent(status.id)}`;
  const output = `${path}/output`;
  const hasOutput = status.has_output && status.state !== "skipped";
  if (!hasOutput) state.panels.delete(output);
  const panel = state.panels.get(output);
  const hasProgress = status.total != null || status.plot.length > 0 || status.counts.succeeded > 0;
  // The lines after a loop's first list its commonest errors, which are shown below anyway.
  const error = status.errors.length > 0 ? status.error?.split("\n")[0] : status.error;
  return h(
    "section",
    { key: status.id, class: `stage ${status.state}`, "aria-label": task_id },
    h(
      "div",
      { class: "title" },
      badge(status.state),
      h("h2", {}, task_id),
      h("span", { class: "component muted" }, component),
      h("span", { class: "state muted" }, stateInWords(status.state)),
      status.state === "running" && view.ranges_task
        ? logLink(view.ranges_task, `Logs of ${task_id}`, "/mapped")
        : logLink(view.log, `Log of ${task_id}`),
      hasOutput && opener(output, "quiet", "Output"),
    ),
    hasProgress && progress(view, path),
    status.pause && h("p", { class: "warning", role: "status" }, status.pause),
    status.waits.map((wait) => h("p", { class: "muted wait", role: "status" }, wait)),
    Object.entries(status.spending).map(budget),
    status.notes.map((note) => h("p", { class: "warning" }, note)),
    withOutcome(view, path),
    error && h("p", { class: "error" }, error),
    errors(view, path),
    panel && preview(panel, output, `Output of ${task_id}`),
  );
}

function result(run) {
  if (!run.has_result) {
    state.panels.delete("result");
    return null;
  }
  if (!state.panels.has("result")) state.panels.set("result", {});
  const content = preview(state.panels.get("result"), "result", "The run's result");
  return h("section", { class: "result", "aria-label": "Result" }, h("h2", {}, "Result"), content);
}

followTheme();
start(() => {
  patch(document.querySelector("main"), h("main", {}, page(state)).children);
  syncDialog();
});
followAddress((address) => {
  openPanelsOfAddress();
  searchFor(address.get("find") ?? "", address.get("stage") ?? "");
});
