// Keeps what is open in the address, after its `#`, so that Back, a reload and a shared link all work.
// Within Airflow, that is the address of the page around the frame.

const host = window.frameElement ? parent : window;
const path = host.location.pathname;

export const readAddress = () => new URLSearchParams(host.location.hash.slice(1));

/** What a person has done is a step that Back undoes. What the page has done by itself `replaces` the last one. */
export function writeAddress(parameters, { replaces = false } = {}) {
  const wanted = String(parameters);
  if (host.location.pathname !== path || wanted === String(readAddress())) return;
  const url = `${path}${host.location.search}${wanted && "#"}${wanted}`;
  host.history[replaces ? "replaceState" : "pushState"](host.history.state, "", url);
}

export function followAddress(onChange) {
  const listener = () => host.location.pathname === path && onChange(readAddress());
  host.addEventListener("popstate", listener);
  addEventListener("pagehide", ({ persisted }) => persisted || host.removeEventListener("popstate", listener));
  listener();
}
