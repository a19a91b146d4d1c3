// The controls that narrow a search. The address has them under the names that the API gives them.

import { $, clock, complain, element, go, here, latest, secondsIn } from "./common.js";
import { ask, shortName, store } from "./server.js";

const ENCODERS = {
  learned: "what the scene shows",
  gist: "layout and texture",
  text: "meaning",
  words: "small parts",
  flda: "objects and background",
  "sift-pyramid": "edges and their places",
};

const controls = $("filters").elements;
const picked = (place, names) => Object.fromEntries(names.filter((name) => place[name]).map((name) => [name, place[name]]));
const options = (pairs) => pairs.map(([value, text]) => element("option", { value }, text));

export const filtersOf = (place) => picked({ source_id: place.source, ...place }, store.filters);

// Returns the parameters of a search, beside its query, and whether any of them narrows it.
export function parametersOf(place) {
  const filters = filtersOf(place);
  for (const name of ["start", "end"]) filters[name] &&= secondsIn(filters[name]);
  return [filters, Object.values(filters).some((value) => value !== undefined)];
}

export const showFilters = latest(async (signal, place) => {
  const isScene = Boolean(place.frame && !place.box);
  const kinds = store.descriptors.filter((name) => !store.lacks[name] || name === place.by);
  const labels = [...new Set([...store.labels, place.label].filter(Boolean))];
  controls.label.replaceChildren(...options([["", "any"], ...labels.map((name) => [name, name])]));
  controls.by.replaceChildren(...options(kinds.map((name) => [name, ENCODERS[name] ?? name])));
  Object.assign(controls.label, { value: place.label ?? "" }).parentElement.hidden = !labels.length;
  Object.assign(controls.by, { value: place.by ?? store.default_by }).parentElement.hidden = !isScene || kinds.length < 2;
  controls.rerank.parentElement.hidden = Boolean(place.text);
  controls.rerank.parentElement.title = isScene ? "Align each hit with the picture, and order them by their fit" : "Look closely at each hit";
  for (const name of ["videos_only", "rerank"]) controls[name].checked = place[name] === "true";
  for (const name of ["start", "end"]) fill(controls[name], /^[\d.]+$/.test(place[name]) ? clock(place[name]).replace(/\.0$/, "") : (place[name] ?? ""));
  const filters = filtersOf(place);
  $("narrow").textContent = Object.keys(filters).length ? `Filters (${Object.keys(filters).length})` : "Filters";
  fill($("video"), filters.source_id ? await videoName(filters.source_id, signal) : "");
});

// What is being typed stays, unless the address has changed for that very control.
function fill(control, value) {
  if (control !== document.activeElement || control.defaultValue !== value) control.value = value;
  control.defaultValue = value;
}

// The search says so if there is no such video.
const videoName = (id, signal) => ask(`sources/${encodeURIComponent(id)}`, {}, signal).then(({ source }) => shortName(source), () => (signal.throwIfAborted(), ""));

async function videosLike(text, signal) {
  const { sources } = await ask("sources", { [text.includes("/") ? "contains" : "named"]: text, limit: 30 }, signal);
  return sources;
}

const suggest = latest(async (signal) => {
  $("videos").replaceChildren(...(await videosLike($("video").value, signal)).map(({ source }) => element("option", { value: shortName(source) })));
});

const chooseVideo = latest(async (signal, text) => {
  const found = text ? await videosLike(text, signal) : [];
  const only = found.find(({ source }) => shortName(source) === text) ?? (found.length === 1 && found[0]);
  if (text && !only) throw new Error(found.length ? `Several videos have “${text}” in their names. Choose one from the list.` : `No video has “${text}” in its name.`);
  go({ ...here(), source: null, source_id: only.id });
});

$("video").oninput = $("video").onfocus = () => suggest();
$("filters").onsubmit = (event) => event.preventDefault();
$("filters").onchange = ({ target }) => {
  if (target === $("video")) return chooseVideo(target.value.trim());
  const value = target.type === "checkbox" ? target.checked && "true" : target.value.trim();
  try {
    go({ ...here(), [target.name]: value && ["start", "end"].includes(target.name) ? secondsIn(value) : value });
  } catch (error) {
    complain(error.message);
  }
};
$("narrow").onclick = () => ($("narrow").ariaExpanded = $("filters").classList.toggle("open"));
