// A stage's errors by stage, type and shape of message, each of which opens into its failed records.

import { h } from "./dom.js";
import { number } from "./format.js";
import { pages, recordTable } from "./records.js";
import { state } from "./state.js";
import { downloads, opener } from "./widgets.js";

/** A malformed line's message starts with its file, whose folder would crowd out the reason. */
const FOLDER = /^(\w+:\/)?\/[^\n:]*\/(?=[^/]+, line \d+: )/;
const FORMATS = ["jsonl", "csv"];

export function errors({ status }, path) {
  const isDue = status.state === "running" && status.counts.failed > 0 && status.errors.length === 0;
  return [
    isDue && h("p", { class: "muted" }, "The failed records appear at the next checkpoint."),
    groups("Failed records", status.errors, status, `${path}/failures`, {}),
    groups("Failures within records", status.nested_errors, status, `${path}/failures`, { nested: true }),
  ];
}

function groups(title, errors, status, path, parameters) {
  if (errors.length === 0) return null;
  const all = downloads(path, FORMATS, parameters.nested ? "?nested=true" : "");
  return h(
    "div",
    { key: title, class: "errors" },
    h("div", { class: "toolbar" }, h("h3", {}, title), all),
    errors.map((group) => errorGroup(title, group, status, path, parameters)),
  );
}

function errorGroup(title, { stage, type, shape, count, message }, status, path, parameters) {
  const query = `?${new URLSearchParams({ stage, type, shape, ...parameters })}`;
  const name = `${path}${query}`;
  const panel = state.panels.get(name);
  const various = shape.endsWith("…") && count > 1 && h("i", {}, "Various messages, such as: ");
  const table = (records) => recordTable(title, records, { isOfGroup: true });
  return h(
    "div",
    { key: name, class: "group" },
    opener(
      name,
      "summary",
      h("b", { class: "count" }, number(count)),
      h("span", { class: "kind" }, h("b", {}, type), h("span", { class: "muted" }, " in "), stage),
      h("span", { class: "message muted" }, various, message.replace(FOLDER, "")),
    ),
    panel && pages(panel, name, status, count, table, downloads(path, FORMATS, query)),
  );
}
