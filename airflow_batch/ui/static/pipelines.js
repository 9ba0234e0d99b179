// The Batch page: every pipeline with its recent runs, those that need attention first.

import { followAddress, writeAddress } from "./address.js";
import { h, patch } from "./dom.js";
import { bytes, counted, moment, number } from "./format.js";
import { dagHref, link } from "./links.js";
import { change, loaded, renewEvery, state } from "./state.js";
import { followTheme } from "./theme.js";
import { failures, runLink, stateOf, trend } from "./trend.js";
import { table } from "./widgets.js";

const COLUMNS = ["Pipeline", "Latest run", "Records", "Failed", "Recent runs", "Watermark", "Stored"];
const LABEL = "Filter by name";
const panel = {};

function page() {
  const pipelines = loaded(panel, "pipelines", state.tick)?.pipelines;
  if (!pipelines) return h("p", { class: "notice" }, panel.problem ?? "Loading…");
  if (pipelines.length === 0) return h("p", { class: "notice" }, "None of the DAGs that you may read has batch stages.");
  const urgent = pipelines.filter(({ attention }) => attention).length;
  const all = counted(pipelines.length, "pipeline");
  const headline = urgent ? `${number(urgent)} of ${all} ${urgent === 1 ? "needs" : "need"} attention` : all;
  const shown = pipelines.filter(({ dag_id }) => dag_id.toLowerCase().includes(state.filter.trim().toLowerCase()));
  const input = { type: "search", placeholder: LABEL, "aria-label": LABEL, value: state.filter, oninput };
  return [
    h("header", { class: "search" }, h("h1", {}, headline), h("input", input)),
    shown.length > 0
      ? h("div", { class: "panel" }, table("runs", "Pipelines", COLUMNS, shown.map(row)))
      : h("p", { class: "notice" }, "No pipeline has such a name."),
  ];
}

function oninput({ target }) {
  writeAddress(new URLSearchParams(target.value ? { name: target.value } : {}), { replaces: true });
  change({ filter: target.value });
}

function row({ dag_id, is_paused, runs, count, size, watermark, attention }) {
  const [latest] = runs;
  const culprit = attention && runs.find((run) => run.state !== "running" && run.state !== "queued");
  // A run that fails before its start, as for a wrong input, is not in the work store.
  const isUnstored = attention && attention !== culprit?.state;
  const affected = runs.filter((run) => run.failed > 0).length;
  return [
    [
      link(dagHref(dag_id), { class: "link name" }, dag_id),
      is_paused && h("span", { class: "muted" }, " paused"),
      !isUnstored && culprit?.error && h("div", { class: "muted why" }, culprit.error),
    ],
    isUnstored
      ? [stateOf(attention), h("div", {}, link(dagHref(dag_id), {}, "See its runs"))]
      : latest
        ? [stateOf(latest.state), h("div", {}, runLink(dag_id, latest, moment(latest.started_at)))]
        : h("span", { class: "muted" }, "No run is stored"),
    !isUnstored && latest?.records != null && number(latest.records),
    !isUnstored && latest?.records != null && failures(latest.failed),
    runs.length > 0 && [
      trend(dag_id, runs, `Recent runs of ${dag_id}`),
      affected > 0 && h("div", { class: "muted" }, `${affected} of ${runs.length} had failed records`),
    ],
    watermark != null && h("code", {}, watermark),
    count > 0 && [bytes(size), h("div", { class: "muted" }, counted(count, "run"))],
  ];
}

followTheme();
renewEvery(() => patch(document.querySelector("main"), h("main", {}, page()).children));
followAddress((address) => change({ filter: address.get("name") ?? "" }));
