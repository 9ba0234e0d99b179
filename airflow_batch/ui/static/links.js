// Links to pages of Airflow's own: the Batch tabs of a DAG and of a run, and the logs of a run's tasks.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./widgets.js";

const AIRFLOW = new URL("../..", import.meta.url).pathname;
const [, DAG, RUN] = location.pathname.slice(AIRFLOW.length).match(/^batch\/dags\/([^/]+)\/(?:runs\/([^/]+)\/)?$/) ?? [];

const dagPage = (dagId) => `${AIRFLOW}dags/${dagId ? encodeURIComponent(dagId) : DAG}`;
const after = (parameters) => (parameters ? `#${new URLSearchParams(parameters)}` : "");

/** Without a `dagId`, these lead to the page's own DAG. The `parameters` say what is open there. */
export const dagHref = (dagId, parameters) => `${dagPage(dagId)}/plugin/batch-runs${after(parameters)}`;

export const runHref = (dagId, runId, parameters) =>
  `${dagPage(dagId)}/runs/${encodeURIComponent(runId)}/plugin/batch${after(parameters)}`;

export const logHref = (task, below = "") => `${dagPage()}/runs/${RUN}/tasks/${encodeURIComponent(task)}${below}`;

/** A plain link would open a second Airflow inside the tab's frame, so the page around it is routed there instead. */
export function openInAirflow(event) {
  if (!window.frameElement || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  parent.history.pushState(null, "", event.currentTarget.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
}

export const link = (href, props, ...content) => h("a", { class: "link", href, onclick: openInAirflow, ...props }, content);

export function logLink(task, label = "Log", below = "") {
  return task && link(logHref(task, below), { class: "quiet", "aria-label": label }, icon("log"), "Log");
}

/** When a key was sent, which leads to that run if it is still stored. */
export function sendingLink({ at, run_id }, parameters) {
  if (run_id == null) return `${moment(at)}, by a run that has been cleaned`;
  return link(runHref(null, run_id, parameters), { title: run_id }, moment(at));
}
