// Asking the server. A busy one is asked again, and answers are kept for as long as the store does not change.

import { address, report } from "./common.js";

const TRIES = 12;
const KEPT = 100;

let answers = new Map();

// What the store holds, as of the last `refresh`.
export const store = { filters: [] };

// A source's name, less the folder that all of them share.
export const shortName = (source) => source.slice(source.startsWith(store.root) ? store.root.length : 0);

export async function refresh(signal) {
  const now = await request("store", {}, { signal });
  if (now.commit !== store.commit) answers = new Map();
  Object.assign(store, now);
}

export async function ask(path, parameters, signal) {
  const key = address(path, parameters);
  if (!answers.has(key)) {
    const answer = await request(path, parameters, { signal });
    answers = new Map([...answers].slice(-KEPT)).set(key, answer);
  }
  return answers.get(key);
}

export async function request(path, parameters = {}, options = {}) {
  try {
    for (let attempt = 1; ; attempt++) {
      const { status, body } = await send(address(`/api/${path}`, parameters), options);
      if (status >= 200 && status < 300) return options.asFile ? body : JSON.parse((await body.text()) || "null");
      if (status === 401) dispatchEvent(new Event("signed-out"));
      if (status !== 429 || attempt === TRIES) throw Object.assign(new Error(await reasonFor(status, body)), { status });
      options.hasWaited = true;
      report("The server is busy. Trying again…");
      await new Promise((resolve) => setTimeout(resolve, Math.min(attempt, 4) * (500 + 500 * Math.random())));
    }
  } finally {
    if (options.hasWaited) report("");
    options.signal?.throwIfAborted();
  }
}

async function reasonFor(status, body) {
  if (status === 401) return "";
  return body.type === "application/json" ? JSON.parse(await body.text()).detail : `The server answered ${status}.`;
}

// Only XMLHttpRequest tells how far an upload has come.
function send(url, { method = "GET", body, headers = {}, signal, onProgress }) {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open(method, url);
    call.responseType = "blob";
    for (const [name, value] of Object.entries(headers)) call.setRequestHeader(name, value);
    if (onProgress) call.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    call.onload = () => resolve({ status: call.status, body: call.response });
    call.onerror = call.onabort = () => reject(new Error("The server cannot be reached."));
    signal?.addEventListener("abort", () => call.abort());
    call.send(body);
  });
}
