// The corpus by video and shot, and a search's hits.

import { $, address, api, card, clock, counted, cure, element, imageOf, latest, nameOf, titleOf } from "./common.js";
import { compare, play } from "./dialogs.js";

const SOURCES_A_PAGE = 48;
const HITS = 20;

const button = (text, onclick) => element("button", { onclick }, text);
const spanOf = (hit) => (hit.time === null ? "still" : `${clock(hit.start)} to ${clock(hit.end)}`);

function hitCard(hit, place, { name, facts, more = [] }) {
  const href = address("/", { frame: hit.frame_id, by: place.by, rerank: place.rerank });
  const actions = [element("a", { href }, "More like this"), hit.time !== null && button("Play", () => play(hit)), ...more];
  return card({ ...hit, href, name, facts, actions });
}

async function sourcesPage(place, page) {
  const offset = page * SOURCES_A_PAGE;
  const { total, sources } = await api("sources", { contains: place.filter, offset, limit: SOURCES_A_PAGE });
  const cards = sources.map((each) =>
    card({ ...each, href: address("/", { source: each.id }), facts: [each.kind, counted(each.frames, "frame")] }),
  );
  return { title: [counted(total, "source")], cards, more: offset + sources.length < total };
}

async function shotsPage(place, page) {
  const { source, shots, more } = await api(`sources/${encodeURIComponent(place.source)}/shots`, { page });
  const length = (hit) => (hit.time === null ? "" : `${(hit.end - hit.start).toFixed(1)} s`);
  const cards = shots.map((hit) => hitCard(hit, place, { name: spanOf(hit), facts: [length(hit)] }));
  return { title: [element("a", { href: "/" }, "All sources"), ` / ${nameOf(source)}`], cards, more };
}

export const showCorpus = latest(async (isLatest, place, page = 0) => {
  $("filter").hidden = Boolean(place.source);
  $("filter").value = place.filter ?? "";
  const { title, cards, more } = await (place.source ? shotsPage : sourcesPage)(place, page);
  if (!isLatest()) return;
  $("browse-title").replaceChildren(...title);
  $("listing")[page ? "append" : "replaceChildren"](...cards);
  if (page) cards[0]?.querySelector("a").focus();
  Object.assign($("more"), { hidden: !more, onclick: () => showCorpus(place, page + 1) });
});

export const showPicture = latest(async (isLatest, frameId) => {
  $("picture").src = imageOf(frameId);
  $("origin").replaceChildren("Your picture");
  if (frameId.startsWith("upload-")) return;
  const frame = await api(`frames/${encodeURIComponent(frameId)}`);
  const link = element("a", { href: address("/", { source: frame.source_id }), title: frame.source }, titleOf(frame));
  if (isLatest()) $("origin").replaceChildren(link);
});

export const showHits = latest(async (isLatest, store, place) => {
  const by = place.by ?? store.default_by;
  const lack = Object.hasOwn(store.lacks, by) && store.lacks[by];
  $("by").value = by;
  $("rerank").checked = Boolean(place.rerank);
  $("lacking").hidden = !lack;
  $("lacking").replaceChildren(...(lack ? cure(lack) : []));
  $("timing").textContent = place.rerank && !lack ? "Aligning…" : "";
  $("hits").ariaBusy = true;
  const started = performance.now();
  let hits = [];
  try {
    if (!lack) ({ hits } = await api("search", { frame_id: place.frame, k: HITS, by, rerank: place.rerank }));
  } finally {
    if (isLatest()) {
      const cards = hits.map((hit) =>
        hitCard(hit, place, {
          facts: [hit.time === null ? "still" : `at ${clock(hit.time)}`, `score ${hit.score.toFixed(3)}`],
          more: [button("Align", () => compare(place.frame, hit))],
        }),
      );
      $("hits").replaceChildren(...cards);
      $("hits").ariaBusy = false;
      $("timing").textContent = hits.length ? `${counted(hits.length, "shot")} in ${Math.round(performance.now() - started)} ms` : "";
    }
  }
});
