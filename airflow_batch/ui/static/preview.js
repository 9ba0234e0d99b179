// The start of a stage's output or of the run's result.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { loaded, state } from "./state.js";
import { downloads, pending, table } from "./widgets.js";

export function preview(panel, path, label) {
  const data = loaded(panel, path, state.run.version);
  if (!data) return pending(panel);
  const { count, columns, rows, json, is_whole } = data;
  const formats = count == null ? ["json"] : ["jsonl", "csv"];
  const size = count == null ? "" : counted(count, rows ? "record" : "item");
  const extent = is_whole ? size : `${size && `${size}. `}Only the start is shown.`;
  return h(
    "div",
    { class: "panel" },
    rows
      ? table("records", label, columns, rows)
      : h("pre", { class: "scroller", tabindex: 0, role: "region", "aria-label": label }, json),
    h("div", { class: "toolbar" }, h("span", { class: "muted" }, extent), downloads(path, formats)),
  );
}
