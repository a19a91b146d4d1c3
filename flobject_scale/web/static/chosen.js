// The hits that are chosen for download. The choice outlasts searches, for as long as the tab is open.

import { $, complain, counted, element, latest, report, titleOf } from "./common.js";
import { request } from "./server.js";

const MOST = 100;
const FILES = { clips: "clips.zip", csv: "hits.csv", edl: "hits.edl" };

const chosen = new Set(JSON.parse(sessionStorage.chosen ?? "[]"));

export function checkbox(hit) {
  const value = hit.track_id ?? hit.frame_id;
  const onchange = ({ target }) => update(() => chosen[target.checked ? "add" : "delete"](value));
  const input = element("input", { type: "checkbox", value, checked: chosen.has(value), ariaLabel: `Choose ${titleOf(hit)}`, onchange });
  return element("label", { className: "choice" }, input);
}

export function update(change = () => {}) {
  change();
  for (const surplus of [...chosen].slice(MOST)) chosen.delete(surplus);
  sessionStorage.chosen = JSON.stringify([...chosen]);
  for (const input of document.querySelectorAll(".choice input")) input.checked = chosen.has(input.value);
  $("chosen").hidden = !chosen.size;
  $("chosen").firstElementChild.textContent = counted(chosen.size, "shot") + (chosen.size === MOST ? ", the most" : "");
}

export const chooseNone = () => update(() => chosen.clear());

// Unticks the shots that the store no longer has, and tells whether there were any.
async function dropRemoved() {
  const isGone = (id) => request(`frames/${encodeURIComponent(id)}`).then(() => false, ({ status }) => status === 404);
  const before = chosen.size;
  for (const id of [...chosen]) if (await isGone(id)) update(() => chosen.delete(id));
  return chosen.size < before;
}

async function download(signal, format) {
  complain("");
  if (format === "clips") report("Cutting the clips…");
  try {
    const file = await request("export", { format, frame_id: [...chosen] }, { signal, asFile: true });
    const anchor = element("a", { href: URL.createObjectURL(file), download: FILES[format] });
    anchor.click();
    setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
  } catch (error) {
    throw error.status === 404 && (await dropRemoved()) ? new Error("Some shots have left the store, and are unticked. Download the rest again.") : error;
  } finally {
    if (format === "clips") report("");
  }
}

for (const each of $("chosen").querySelectorAll("[value]")) each.onclick = latest((signal) => download(signal, each.value));
$("choose-none").onclick = chooseNone;
$("choose-all").onclick = () =>
  update(() => document.querySelectorAll("section:not([hidden]) .choice input").forEach(({ value }) => chosen.add(value)));
