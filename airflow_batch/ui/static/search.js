// Finds records by key, index or text. Text is searched in short requests, to show progress and allow a stop.

import { h } from "./dom.js";
import { counted, number, percent } from "./format.js";
import { dagHref, link } from "./links.js";
import { PAGE, recordTable } from "./records.js";
import { change, keepInAddress, request, state } from "./state.js";
import { icon } from "./widgets.js";

const LABEL = "Find by key, index or text";
const RENEWAL_SECONDS = 5;

export function search(run) {
  const stages = run.stages.filter(({ status }) => status.is_ranged || status.counts.failed > 0);
  if (stages.length === 0) return null;
  if (state.search && !state.search.work && state.search.version !== versionOf(run)) queueMicrotask(renew);
  const { text = "", stage = "" } = Object.fromEntries(state.search?.query ?? []);
  const option = ({ task_id, status: { id } }) => h("option", { key: id, value: id, selected: id === stage ? "" : null }, task_id);
  const options = [h("option", { value: "" }, "All stages"), stages.map(option)];
  const oninput = ({ target }) => target.value === "" && close();
  const input = { name: "text", type: "search", placeholder: LABEL, "aria-label": LABEL, maxlength: 1000 };
  return h(
    "section",
    { class: "search", role: "search" },
    h(
      "form",
      { onsubmit },
      h("input", { ...input, value: text, oninput }),
      stages.length > 1 && h("select", { name: "stage", "aria-label": "Stage" }, options),
      h("button", { class: "outline" }, icon("search"), "Find"),
    ),
    state.search && results(state.search, stages.length > 1),
  );
}

/** Changes when a record may have another outcome. While a stage runs, that is every few seconds. */
function versionOf({ version, state, stages }) {
  const ofStage = ({ status }) => [status.state, status.state === "running" && Math.floor(status.elapsed / RENEWAL_SECONDS)];
  return String([version, state, stages.map(ofStage)]);
}

function onsubmit(event) {
  event.preventDefault();
  const { text, stage = "" } = Object.fromEntries(new FormData(event.target));
  state.search?.work?.abort();
  state.search = null;
  searchFor(text.trim(), stage);
  keepInAddress();
}

/** The search begins as soon as it is shown, which needs the run. */
export function searchFor(text, stage) {
  const query = new URLSearchParams({ text, ...(stage && { stage }) });
  if (String(query) !== String(state.search?.query)) {
    state.search?.work?.abort();
    state.search = text === "" ? null : { ...nothingFound(), query, version: null, work: null, problem: null };
  }
  change({});
}

/** `cursor` is empty before the text has been searched at all, and null once all of it has. */
const nothingFound = () => ({ records: [], cursor: "", searched: 0, total: 0, isByKey: false });

/** Searches for the first time, or again as far as before. What was found stays up until that is done. */
function renew() {
  const shown = state.search;
  if (!shown || shown.work || shown.version === versionOf(state.run)) return;
  const isFirst = shown.version === null;
  const extent = isFirst || shown.cursor === null ? Infinity : shown.searched;
  const wanted = Math.max(shown.records.length, PAGE);
  const hadText = !isFirst && !shown.isByKey && shown.cursor !== "" && shown.hasKey;
  shown.version = versionOf(state.run);
  work(shown, async (_, signal) => {
    const search = isFirst ? shown : { ...nothingFound(), query: shown.query };
    const { by_key, by_index } = await request(`lookup?${search.query}`, { signal });
    search.isByKey = search.hasKey = by_key.length > 0;
    add(search, search.isByKey ? by_key : by_index);
    if (!search.isByKey || hadText) await searchText(search, signal, isFirst ? undefined : wanted, extent);
    Object.assign(shown, search);
  });
}

/** Goes on until a page more has been found. */
async function searchText(search, signal, wanted = search.records.length + PAGE, extent = Infinity) {
  search.isByKey = false;
  while (search.cursor !== null && search.records.length < wanted && search.searched < extent) {
    change({});
    const more = new URLSearchParams({ cursor: search.cursor, limit: Math.min(wanted - search.records.length, 100) });
    const { records, ...place } = await request(`search?${search.query}&${more}`, { signal });
    add(Object.assign(search, place), records);
  }
}

/** A record is found in each stage on its way, and is listed once. */
function add(search, records) {
  const places = (record) => (record.way ?? [record]).map(({ of, index }) => `${of} ${index}`);
  const known = new Set(search.records.flatMap(places));
  search.records.push(...records.filter((record) => !places(record).some((place) => known.has(place))));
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
  keepInAddress();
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
        search.hasKey && link(dagHref(null, { key: search.query.get("text") }), { class: "quiet" }, "Its history"),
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
