// A search's hits: for a picture, a box in one, a text or a discovered object.

import { $, button, clock, counted, cure, element, entitle, latest, link, sentence, titleOf } from "./common.js";
import { hitCard, offerPlaying } from "./cards.js";
import { compare } from "./dialogs.js";
import { filtersOf, parametersOf } from "./filters.js";
import { ask, store } from "./server.js";

const HITS = 20;
const OBJECTS = 12; // each may need a pass through the model

// Returns the kind of search, as `store.lacks` names it; a title; and the API's parameters for the query.
function queryOf({ text, object, frame, box, by, rerank, closest }) {
  if (text) return ["text", `“${text}”`, { text, k: HITS, min_score: closest && 0 }];
  if (object) return ["box", "Objects like this one", { object_id: object, k: OBJECTS, rerank }];
  if (box) return ["box", "Objects like this one", { frame_id: frame, box, k: OBJECTS, rerank }];
  return [by ?? store.default_by, "Similar scenes", { frame_id: frame, k: HITS, by, rerank }];
}

export const showHits = latest(async (signal, place) => {
  const [kind, title, query] = queryOf(place);
  const started = performance.now();
  entitle(($("results-title").textContent = title));
  $("timing").textContent = "Searching…";
  $("verdict").replaceChildren();
  $("hits").ariaBusy = true;
  let [items, verdict, timing] = [[], [], ""];
  try {
    const [filters, isNarrowed] = parametersOf(place);
    if (Object.hasOwn(store.lacks, kind)) {
      verdict = [cure(store.lacks[kind])];
    } else {
      const { hits, closest } = await ask("search", { ...query, ...filters }, signal);
      const milliseconds = Math.round(performance.now() - started);
      [items, verdict] = [itemsOf(hits, place), verdictOn(hits, closest, place, isNarrowed)];
      timing = hits.length ? counted(hits.length, hits.some((hit) => hit.track_id) ? "hit" : "shot") + (milliseconds > 2 ? ` in ${milliseconds.toLocaleString("en")} ms` : "") : "";
      if (isUploadedScene(place) && hits.some(({ same }) => same)) $("results-title").textContent = "Matches";
      else if (isUploadedScene(place)) $("results-title").textContent = "No match";
    }
  } catch (error) {
    signal.throwIfAborted();
    verdict = error.message ? [notice(sentence(error.message))] : [];
  }
  $("verdict").replaceChildren(...verdict);
  Object.assign($("hits"), { ariaBusy: false }).replaceChildren(...items);
  $("timing").textContent = timing;
  dispatchEvent(new Event("shown"));
  await offerPlaying($("hits"), signal);
});

const isUploadedScene = ({ frame, box }) => Boolean(frame?.startsWith("upload-") && !box);
const notice = (...children) => element("p", { className: "notice" }, ...children);

function closestInWords(closest) {
  if (!closest) return "";
  const likeness = closest.looks_like ? `, which looks like “${closest.looks_like}”` : "";
  return `The closest is ${titleOf(closest)}${likeness}. `;
}

function verdictOn(hits, closest, place, isNarrowed) {
  const within = isNarrowed ? " within these filters" : "";
  if (place.text && place.closest) return [notice("These are the closest shots, however poorly they fit.")];
  if (place.text && !hits.length) return [notice(`Nothing fits${within}. ${closestInWords(closest)}`, link("Show the closest shots anyway", { ...place, closest: "true" }))];
  if (!hits.length) return [notice(`There is no shot${within}.`)];
  const isStranger = isUploadedScene(place) && !hits.some(({ same }) => same);
  return isStranger ? [notice(`Your picture was not found${within || " in this store"}. The scenes below only resemble it.`)] : [];
}

function itemsOf(hits, place) {
  const kept = { ...filtersOf(place), by: place.frame && !place.box && place.by, rerank: place.rerank };
  const cardOf = (hit) =>
    hitCard(hit, kept, {
      facts: [hit.time === null ? "still" : `at\u00a0${clock(hit.time)}`, `score\u00a0${hit.score.toFixed(place.frame && !place.box ? 3 : 2)}`],
      badge: hit.same && (hit.ambiguous ? "same view, time unsure" : "same view"),
      more: place.frame && !place.box ? [button("Align", () => compare(place.frame, hit))] : [],
    });
  if (!isUploadedScene(place)) return hits.map(cardOf);
  const [same, similar] = [true, false].map((wanted) => hits.filter((hit) => hit.same === wanted).map(cardOf));
  return [...same, ...(similar.length ? [element("li", { className: "heading" }, element("h2", {}, "Similar scenes")), ...similar] : [])];
}
