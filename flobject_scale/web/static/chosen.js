// The hits that are chosen for download. The choice outlasts searches, for as long as the tab is open.

import { $, counted, element, latest, report, titleOf } from "./common.js";
import { request } from "./server.js";

const MOST = 100;
const FILES = { clips: "clips.zip", csv: "hits.csv", edl: "hits.edl" };

const chosen = new Set(JSON.parse(sessionStorage.chosen ?? "[]"));

export function checkbox(hit) {
  const { frame_id: value } = hit;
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

const download = latest(async (signal, format) => {
  report(format === "clips" ? "Cutting the clips…" : "");
  try {
    const file = await request("export", { format, frame_id: [...chosen] }, { signal, asFile: true });
    const anchor = element("a", { href: URL.createObjectURL(file), download: FILES[format] });
    anchor.click();
    setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
  } finally {
    report("");
  }
});

for (const each of $("chosen").querySelectorAll("[value]")) each.onclick = () => download(each.value);
$("choose-none").onclick = chooseNone;
$("choose-all").onclick = () =>
  update(() => document.querySelectorAll("section:not([hidden]) .choice input").forEach(({ value }) => chosen.add(value)));
