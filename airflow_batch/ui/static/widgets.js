import { h } from "./dom.js";
import { state, toggle } from "./state.js";

const ICONS = {
  succeeded: "M4 8.5l2.7 2.7L12 5.5",
  failed: "M5 5l6 6M11 5l-6 6",
  partial: "M8 4v5M8 12v.01",
  running: "M8 3.5A4.5 4.5 0 1 1 3.5 8",
  waiting: "M8 4.5V8l2.5 1.5",
  skipped: "M4.5 5l3 3-3 3M9 5l3 3-3 3",
  not_run: "M5 8h6",
  chevron: "M6 4l4 4-4 4",
  download: "M8 2.5v8M4.5 7L8 10.5 11.5 7M3 13.5h10",
  filtered: "M3.5 4.5h9L9 8.5V12l-2-1V8.5z",
  unprocessed: "M5 8h6",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.3 10.3l3.2 3.2",
  log: "M3 4h10M3 8h10M3 12h6",
  retry: "M3 8a5 5 0 1 0 1.6-3.7L3 5.8M3 2.6v3.2h3.2",
};
const FORMATS = { json: "JSON", jsonl: "JSON Lines", csv: "CSV" };

export const icon = (name) =>
  h("svg", { class: `icon icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: ICONS[name] }));

export const stateInWords = (name) => name.replace("_", " ");

export const badge = (name) => h("span", { class: `badge ${name}`, title: name === "partial" ? null : stateInWords(name) }, icon(name));

/** A button that opens and closes the panel of this name. */
export function opener(name, className, ...content) {
  const props = { class: className, "aria-expanded": state.panels.has(name), onclick: () => toggle(name) };
  return h("button", props, icon("chevron"), content);
}

/** Airflow 3.2 does not let the tab's frame download, so there the page around it follows the link. */
function downloadInAirflow(event) {
  const sandbox = window.frameElement?.sandbox;
  if (!sandbox?.length || sandbox.contains("allow-downloads")) return;
  event.preventDefault();
  Object.assign(parent.document.createElement("a"), { href: event.currentTarget.href, download: "" }).click();
}

export function downloads(path, formats, query = "") {
  const link = (format) => {
    const props = { class: "quiet", href: `${path}.${format}${query}`, download: "", onclick: downloadInAirflow };
    return h("a", { ...props, "aria-label": `Download ${FORMATS[format]}` }, icon("download"), FORMATS[format]);
  };
  return h("span", { class: "downloads" }, formats.map(link));
}

export const pending = (panel) => h("p", { class: "pending muted" }, panel.problem ?? "Loading…");

export const table = (className, label, columns, rows) =>
  h(
    "div",
    { class: "scroller", tabindex: 0, role: "region", "aria-label": label },
    h(
      "table",
      { class: className },
      h("thead", {}, h("tr", {}, columns.map((name) => h("th", { scope: "col" }, name)))),
      h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell, n) => h("td", { "data-column": columns[n] }, cell))))),
    ),
  );
