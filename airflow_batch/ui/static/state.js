// What the page knows, and how it asks for more. Paths are relative to the page.

import { readAddress, writeAddress } from "./address.js";

const LIVE_PAUSE = 1000;
const ENDED_PAUSE = 10000; // An ended run can still be cleared from elsewhere.

export const state = {
  /** The latest answer of `status`. */
  run: null,
  /** Why that could not be renewed. */
  problem: null,
  /** The open panels by name, each with what `loaded` has fetched for it. */
  panels: new Map(),
  /** The search that is shown, if any: see `search.js`. */
  search: null,
  /** Rises whenever a page that looks across runs is to be renewed. */
  tick: 0,
  isConfirming: false,
  isRedriving: false,
  redriveProblem: null,
};

let render;
let timer;
let polls = 0;

export function start(onChange) {
  render = onChange;
  document.addEventListener("visibilitychange", poll);
  poll();
}

/** Starts a page that looks across runs. */
export function renewEvery(onChange) {
  render = onChange;
  const renew = () => document.hidden || change({ tick: state.tick + 1 });
  setInterval(renew, ENDED_PAUSE);
  document.addEventListener("visibilitychange", renew);
}

/** Puts a run's search and its open panels in the address. The result's panel is always open. */
export function keepInAddress(options) {
  const address = new URLSearchParams();
  const { text, stage } = Object.fromEntries(state.search?.query ?? []);
  if (text) address.set("find", text);
  if (stage) address.set("stage", stage);
  for (const [name, { outcome = "", offset = 0 }] of state.panels) {
    if (name !== "result") address.append("open", [name, outcome, offset || ""].join(" ").trimEnd());
  }
  writeAddress(address, options);
}

export function openPanelsOfAddress() {
  const wanted = readAddress().getAll("open").map((each) => each.split(" "));
  const known = state.panels;
  state.panels = new Map(known.has("result") ? [["result", known.get("result")]] : []);
  for (const [name, outcome, offset] of wanted) {
    const isSame = (known.get(name)?.outcome ?? "") === (outcome ?? "");
    const panel = (isSame && known.get(name)) || {};
    state.panels.set(name, Object.assign(panel, { outcome: outcome || undefined, offset: Math.max(parseInt(offset) || 0, 0) }));
  }
}

export function change(changes) {
  Object.assign(state, changes);
  render();
}

export const isLive = (run) => run.state !== "success" && run.state !== "failed";

export async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("Airflow is not answering at the moment.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  if (response.status === 401) throw new Error("Your session has ended, so reload the page to sign in again.");
  throw new Error(typeof body?.detail === "string" ? body.detail : `Airflow answered with status ${response.status}.`);
}

async function poll() {
  clearTimeout(timer);
  const own = ++polls;
  if (document.hidden && state.run) return;
  const changes = await request("status").then(
    (run) => ({ run, problem: null }),
    (error) => ({ problem: error.message }),
  );
  if (own !== polls) return;
  timer = setTimeout(poll, !changes.problem && isLive(changes.run) ? LIVE_PAUSE : ENDED_PAUSE);
  for (const panel of state.panels.values()) if (panel.problem) panel.path = null; // So it is tried again.
  change(changes);
}

export function toggle(name) {
  if (!state.panels.delete(name)) state.panels.set(name, {});
  keepInAddress();
  render();
}

/** The panel's content, which is fetched again when its `path` or `version` changes. The old stays up meanwhile. */
export function loaded(panel, path, version) {
  if (!panel.isLoading && (panel.path !== path || panel.version !== version)) {
    Object.assign(panel, { path, version, isLoading: true });
    request(path)
      .then(
        (data) => ({ data, problem: null }),
        (error) => ({ data: null, problem: error.message }),
      )
      .then((answer) => {
        Object.assign(panel, answer, { isLoading: false });
        render();
      });
  }
  return panel.data;
}

export async function redrive() {
  if (state.isRedriving) return;
  change({ isRedriving: true, redriveProblem: null });
  try {
    await request("redrive", { method: "POST", headers: { "Content-Type": "application/json" }, body: "{}" });
    await poll();
    change({ isRedriving: false, isConfirming: false });
  } catch (error) {
    change({ isRedriving: false, redriveProblem: error.message });
  }
}
