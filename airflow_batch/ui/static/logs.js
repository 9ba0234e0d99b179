// Links to the logs of the run's tasks, which are pages of Airflow's own.

import { h } from "./dom.js";
import { icon } from "./widgets.js";

const RUN_PAGE = location.pathname.replace(/\/batch(\/dags\/[^/]+\/runs\/[^/]+)\/$/, "$1");

export const logHref = (task, below = "") => `${RUN_PAGE}/tasks/${encodeURIComponent(task)}${below}`;

/** A plain link would open a second Airflow inside the tab's frame, so the page around it is routed there instead. */
export function openInAirflow(event) {
  if (!window.frameElement || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  parent.history.pushState(null, "", event.currentTarget.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
}

export function logLink(task, label = "Log", below = "") {
  if (!task) return null;
  const props = { class: "quiet", href: logHref(task, below), onclick: openInAirflow, "aria-label": label };
  return h("a", props, icon("log"), "Log");
}
