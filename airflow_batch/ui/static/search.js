// Finds records by key, index or text. Text is searched in short requests, to show progress and allow a stop.

import { h } from "./dom.js";
import { counted, number, percent } from "./format.js";
import { PAGE, recordTable } from "./records.js";
import { change, request, state } from "./state.js";
import { icon } from "./widgets.js";

const LABEL = "Find by key, index or text";

export function search(run) {
  const stages = run.stages.filter(({ status }) => status.is_ranged || status.counts.failed > 0);
  if (stages.length === 0) return null;
  const option = ({ task_id, status }) => h("option", { key: status.id, value: status.id }, task_id);
  const options = [h("option", { value: "" }, "All stages"), stages.map(option)];
  const oninput = ({ target }) => target.value === "" && close();
  return h(
    "section",
    { class: "search", role: "search" },
    h(
      "form",
      { onsubmit },
      h("input", { name: "text", type: "search", placeholder: LABEL, "aria-label": LABEL, maxlength: 1000, oninput }),
      stages.length > 1 && h("select", { name: "stage", "aria-label": "Stage" }, options),
      h("button", { class: "outline" }, icon("search"), "Find"),
    ),
    state.search && results(state.search, stages.length > 1),
  );
}

function onsubmit(event) {
  event.preventDefault();
  const { text, stage } = Object.fromEntries(new FormData(event.target));
  close();
  if (text.trim() === "") return;
  const query = new URLSearchParams({ text: text.trim(), ...(stage && { stage }) });
  // `cursor` is empty before the text has been searched at all, and null once all of it has.
  state.search = { query, records: [], cursor: "", searched: 0, total: 0, isByKey: false, work: null, problem: null };
  work(state.search, async (search, signal) => {
    const { by_key, by_index } = await request(`lookup?${query}`, { signal });
    search.isByKey = by_key.length > 0;
    add(search, search.isByKey ? by_key : by_index);
    if (!search.isByKey) await searchText(search, signal);
  });
}

/** Goes on until a page more has been found. */
async function searchText(search, signal) {
  const wanted = search.records.length + PAGE;
  search.isByKey = false;
  while (search.cursor !== null && search.records.length < wanted) {
    change({});
    const more = new URLSearchParams({ cursor: search.cursor, limit: wanted - search.records.length });
    const { records, ...place } = await request(`search?${search.query}&${more}`, { signal });
    add(Object.assign(search, place), records);
  }
}

function add(search, records) {
  const isNew = ({ of, index }) => !search.records.some((known) => known.of === of && known.index === index);
  search.records.push(...records.filter(isNew));
}

async function work(search, steps) {
  const own = new AbortController();
  Object.assign(search, { work: own, problem: null });
  change({});
  try {
    await steps(search, own.signal);
  } catch (error) {
    if (!own.signal.aborted) search.problem = error.message;
  }
  search.work = null;
  change({});
}

function close() {
  state.search?.work?.abort();
  change({ search: null });
}

function results(search, namesStages) {
  const { records, cursor, searched, total } = search;
  const fraction = total ? searched / total : 0;
  const done = parseInt(percent(fraction));
  const bar = { class: "bar", role: "progressbar", "aria-label": "Search", "aria-valuenow": done };
  // One button changes its job, so that it keeps the focus.
  const [action, onclick] = search.work
    ? ["Stop", () => search.work.abort()]
    : [search.isByKey ? "Search the text too" : "Find more", () => work(search, searchText)];
  return h(
    "div",
    { class: "panel" },
    records.length > 0 && recordTable("Records found", records, { namesStages }),
    h(
      "div",
      { class: "toolbar" },
      h("span", { class: "muted", role: "status" }, search.problem ?? summary(search)),
      h(
        "span",
        {},
        cursor !== null && h("button", { key: "action", class: "quiet", onclick }, action),
        h("button", { key: "close", class: "quiet", onclick: close }, "Close"),
      ),
    ),
    search.work && h("div", bar, h("span", { class: "running", style: { width: `${100 * fraction}%` } })),
  );
}

function summary({ records, cursor, searched, total, isByKey, work }) {
  const found = records.length > 0 ? `${counted(records.length, "record")} found` : "No record found";
  if (isByKey) return `${found} by key.`;
  if (cursor === null) return `${found} among ${number(total)}.`;
  const extent = total ? `, in ${number(searched)} of ${number(total)}` : "";
  return `${work ? "Searching… " : ""}${found} so far${extent}.`;
}
