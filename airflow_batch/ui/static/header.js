// The run in one line, and the way to redrive it.

import { h } from "./dom.js";
import { counted, sum } from "./format.js";
import { change, isLive, redrive, state } from "./state.js";
import { icon } from "./widgets.js";

const NO_PERMISSION = "Retrying needs the permission to clear this DAG's tasks.";

export function header(run) {
  const failed = sum(run.stages.map(({ status }) => status.counts.failed));
  const nested = sum(run.stages.flatMap(({ status }) => status.nested_errors.map(({ count }) => count)));
  const refusal = run.redrive && (run.redrive.refusal ?? (run.may_clear ? null : NO_PERMISSION));
  const hasButton = run.redrive && !(run.notice && run.redrive.refusal);
  const button = { class: "primary", disabled: refusal && "", onclick: () => change({ isConfirming: true }) };
  return h(
    "header",
    {},
    h(
      "div",
      {},
      h("h1", { tabindex: -1, "aria-live": "polite" }, run.notice ?? headline(run, failed, nested)),
      refusal && h("p", { class: "muted" }, refusal),
    ),
    hasButton && h("button", button, icon("retry"), failed + nested ? "Retry failed records" : "Retry failed stages"),
    confirmation(run.redrive?.stages ?? [], run.is_paused),
  );
}

function headline(run, failed, nested) {
  const named = (wanted) => run.stages.flatMap((stage) => (stage.status.state === wanted ? stage.task_id : []));
  if (isLive(run) && run.is_paused && named("running").length === 0) return "Waiting, as the DAG is paused";
  if (run.state === "queued") return "Queued";
  const paused = run.stages.flatMap(({ task_id, status }) => (status.pause ? task_id : []));
  if (paused.length > 0) return `Paused for an outage in ${paused.join(", ")}`;
  if (isLive(run)) return `Running ${named("running").join(", ")}`.trim();
  const [culprit] = named("failed");
  const ending = run.state === "success" ? "Succeeded" : culprit ? `Failed in ${culprit}` : "Failed";
  const failures = [failed > 0 && counted(failed, "failed record"), nested > 0 && counted(nested, "nested failure")];
  return failed + nested ? `${ending}, with ${failures.filter(Boolean).join(" and ")}` : ending;
}

function confirmation(stages, isPaused) {
  const close = () => change({ isConfirming: false, redriveProblem: null });
  return h(
    "dialog",
    { "aria-labelledby": "retry-title", onclose: close },
    h("h2", { id: "retry-title" }, "Retry what failed?"),
    h("p", {}, "This clears ", h("b", {}, stages.join(", ")), " and all that follows, on the DAG's latest version."),
    h("p", { class: "muted" }, "No loop repeats the effects of a success. Other stages run again whole."),
    isPaused && h("p", { class: "warning" }, "This DAG is paused, so the retry will wait until you unpause it."),
    state.redriveProblem && h("p", { class: "error", role: "alert" }, state.redriveProblem),
    h(
      "div",
      { class: "actions" },
      h("button", { class: "outline", onclick: close }, "Cancel"),
      h("button", { class: "primary", "aria-disabled": state.isRedriving, onclick: redrive }, "Retry"),
    ),
  );
}

/** Only a call makes a dialog modal. */
export function syncDialog() {
  const dialog = document.querySelector("dialog");
  state.isConfirming &&= Boolean(state.run?.redrive); // Someone else may have been quicker.
  if (!dialog || dialog.open === state.isConfirming) return;
  if (state.isConfirming) return dialog.showModal();
  dialog.close();
  // After a redrive, the button that had the focus is gone.
  if (!state.run.redrive) document.querySelector("h1").focus();
}
