// What the page knows, and how it asks for more. Paths are relative to the page, which is below its run.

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
