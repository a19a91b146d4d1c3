// Helpers for every view. Text only ever enters the page as text nodes, so no name can become markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function address(path, parameters) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export async function api(path, parameters = {}, options = {}) {
  const response = await fetch(address(`/api/${path}`, parameters), options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  options.signal?.throwIfAborted();
  if (response.status === 401) askForToken();
  if (!response.ok) throw new Error(response.status === 401 ? "" : answer.detail);
  return answer;
}

export function askForToken() {
  $("browse").hidden = $("results").hidden = true;
  $("sign-in").hidden = false;
  $("token").focus();
}

// Wraps a function that takes an abort signal. Each call aborts the one before, on the server too.
export function latest(action) {
  let controller;
  return async (...parameters) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    try {
      await action(signal, ...parameters);
    } catch (error) {
      if (!signal.aborted) complain(error.message);
    }
  };
}

export function complain(message) {
  Object.assign($("problem"), { textContent: message, hidden: !message });
}

export const cure = (command) => ["This store cannot do that yet. To enable it, run:", element("code", {}, command)];
export const imageOf = (frameId) => `/api/frames/${encodeURIComponent(frameId)}/image`;
export const nameOf = (source) => source.split("/").pop();
export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

export const titleOf = (hit) => nameOf(hit.source) + (hit.time === null ? "" : ` at ${clock(hit.time)}`);

export function card({ href, thumbnail, source, name = nameOf(source), facts, actions = [] }) {
  const link = element(
    "a",
    { href, title: source },
    element("img", { src: thumbnail, alt: "", loading: "lazy" }),
    element("span", { className: "name" }, name),
    element("span", { className: "facts" }, ...facts.map((fact) => element("span", {}, fact))),
  );
  return element("li", { className: "card" }, link, actions.length && element("div", { className: "actions" }, ...actions));
}
