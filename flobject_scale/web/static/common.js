// Helpers for every view. Text only ever enters the page as text nodes, so no name can become markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (text, onclick, properties) => element("button", { type: "button", onclick, ...properties }, text);
export const link = (text, place, properties) => element("a", { href: address("/", place), ...properties }, text);
export const soft = (...children) => element("p", { className: "soft" }, ...children);
export const cure = (command) => soft("This store cannot do that yet. To enable it, run:", element("code", {}, command));

// Empty values are left out, and a list repeats its name.
export function address(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const query = String(new URLSearchParams(pairs.filter(([, value]) => value || value === 0)));
  return query ? `${path}?${query}` : path;
}

// Flags may repeat, and stay lists.
export function placeOf({ search }) {
  const query = new URLSearchParams(search);
  return Object.fromEntries([...query].map(([name, value]) => [name, name.endsWith("flag") ? query.getAll(name) : value]));
}

export const here = () => placeOf(location);

// The address holds all that is shown, so every result has its own URL. Controls change the address and nothing else.
export function go(place, how = "pushState") {
  history.replaceState({ ...history.state, scroll: scrollY }, "");
  history[how](null, "", address("/", place));
  dispatchEvent(new Event("moved"));
}

// Wraps a function that takes an abort signal. Each call, and `stop`, aborts the one before, on the server too.
export function latest(action) {
  let controller;
  const stop = () => controller?.abort();
  const run = async (...parameters) => {
    stop();
    const { signal } = (controller = new AbortController());
    try {
      await action(signal, ...parameters);
    } catch (error) {
      if (!signal.aborted) complain(error.message);
    }
  };
  return Object.assign(run, { stop });
}

export function complain(message) {
  $("problem").firstChild.textContent = message && sentence(message);
  $("problem").hidden = !message;
}

// Says what is being waited for, with the share that is done if that is known.
export function report(activity, share) {
  const [text, bar] = $("activity").children;
  text.textContent = activity;
  if (share === undefined) bar.removeAttribute("value");
  else bar.value = share;
  $("activity").hidden = !activity;
}

// Returns a box of a picture as an element to lay over it.
export function boxOver([x, y, across, down], width, height, ...children) {
  const node = element("div", { className: "box" }, ...children);
  const [left, top, wide, high] = [x / width, y / height, across / width, down / height].map((share) => `${100 * share}%`);
  Object.assign(node.style, { left, top, width: wide, height: high });
  return node;
}

export const sentence = (text) => (/^\S*[./]\S/.test(text) ? text : text[0].toUpperCase() + text.slice(1));
export const entitle = (text) => (document.title = `${text} · Flobject Scale`);
export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const imageOf = (frameId) => `/api/frames/${encodeURIComponent(frameId)}/image`;
export const sourceIdOf = (frameId) => frameId.slice(0, 32);
export const nameOf = (source) => source.split("/").pop();
export const titleOf = (hit) => nameOf(hit.source) + (hit.time === null ? "" : ` at ${clock(hit.time)}`);
export const spanOf = (start, end) => (start === null ? "still" : `${clock(start)} to ${clock(end)}`);

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const rest = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

export function secondsIn(text) {
  if (!/^(\d+:){0,2}\d+(\.\d+)?$/.test(text)) throw new Error(`“${text}” is no time. Write 90.5, or 1:30, or 0:01:30.`);
  return text.split(":").reduce((total, part) => 60 * total + Number(part), 0);
}
