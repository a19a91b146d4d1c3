// The corpus by video and shot, and a search's hits.

import { $, address, api, card, clock, counted, cure, element, imageOf, latest, nameOf, titleOf } from "./common.js";
import { compare, play } from "./dialogs.js";

const SOURCES_A_PAGE = 48;
const HITS = 20;

const button = (text, onclick) => element("button", { onclick }, text);
const entitle = (text) => (document.title = `${text} · Flobject Scale`);
const spanOf = (hit) => (hit.time === null ? "still" : `${hit.approximate ? "about " : ""}${clock(hit.start)} to ${clock(hit.end)}`);

function hitCard(hit, place, { name, facts, more = [] }) {
  const href = address("/", { frame: hit.frame_id, by: place.by, rerank: place.rerank });
  const actions = [element("a", { href }, "More like this"), hit.time !== null && button("Play", () => play(hit)), ...more];
  return card({ ...hit, href, name, facts, actions });
}

async function sourcesPage(place, page, signal) {
  const offset = page * SOURCES_A_PAGE;
  const { total, sources } = await api("sources", { contains: place.filter, offset, limit: SOURCES_A_PAGE }, { signal });
  const cards = sources.map((each) =>
    card({ ...each, href: address("/", { source: each.id }), facts: [each.kind, counted(each.frames, "frame")] }),
  );
  return { title: [counted(total, "source")], cards, more: offset + sources.length < total };
}

async function shotsPage(place, page, signal) {
  const { source, shots, more } = await api(`sources/${encodeURIComponent(place.source)}/shots`, { page }, { signal });
  const length = (hit) => (hit.time === null ? "" : `${(hit.end - hit.start).toFixed(1)} s`);
  const cards = shots.map((hit) => hitCard(hit, place, { name: spanOf(hit), facts: [length(hit)] }));
  return { title: [element("a", { href: "/" }, "All sources"), ` / ${nameOf(source)}`], cards, more };
}

// The history entry remembers how many pages were open, and how far down, so that Back returns there.
export const showCorpus = latest(async (signal, place, from = 0) => {
  $("filter").hidden = Boolean(place.source);
  $("filter").value = place.filter ?? "";
  const pages = Math.max(history.state?.pages ?? 1, from + 1);
  for (let page = from; page < pages; page++) {
    const { title, cards, more } = await (place.source ? shotsPage : sourcesPage)(place, page, signal);
    $("browse-title").replaceChildren(...title);
    $("listing")[page ? "append" : "replaceChildren"](...cards);
    if (from) cards[0]?.querySelector("a").focus();
    Object.assign($("more"), { hidden: !more, onclick: () => showCorpus(place, pages) });
  }
  entitle($("browse-title").textContent);
  if (from) history.replaceState({ pages }, "");
  else if (history.state?.scroll) scrollTo(0, history.state.scroll);
});

export const showPicture = latest(async (signal, frameId) => {
  $("picture").src = imageOf(frameId);
  $("origin").replaceChildren("Your picture");
  entitle("Like your picture");
  if (frameId.startsWith("upload-")) return;
  const frame = await api(`frames/${encodeURIComponent(frameId)}`, {}, { signal });
  const link = element("a", { href: address("/", { source: frame.source_id }), title: frame.source }, titleOf(frame));
  $("origin").replaceChildren(link);
  entitle(`Like ${titleOf(frame)}`);
});

$("picture").onload = $("picture").onerror = () => {
  const { naturalWidth, naturalHeight } = $("picture");
  $("picture").closest("aside").style.visibility = naturalWidth ? "" : "hidden";
  $("picture").parentElement.style.setProperty("--aspect", naturalWidth / naturalHeight);
};

export const showHits = latest(async (signal, store, place) => {
  const by = place.by ?? store.default_by;
  const rerank = place.rerank === "true";
  const lack = Object.hasOwn(store.lacks, by) && store.lacks[by];
  $("by").value = by;
  $("rerank").checked = rerank;
  $("lacking").hidden = !lack;
  $("lacking").replaceChildren(...(lack ? cure(lack) : []));
  $("timing").textContent = rerank && !lack ? "Aligning…" : "";
  $("hits").ariaBusy = true;
  const started = performance.now();
  let hits = [];
  try {
    if (!lack) ({ hits } = await api("search", { frame_id: place.frame, k: HITS, by, rerank }, { signal }));
  } finally {
    if (!signal.aborted) {
      const cards = hits.map((hit) =>
        hitCard(hit, place, {
          facts: [hit.time === null ? "still" : `at\u00a0${clock(hit.time)}`, `score\u00a0${hit.score.toFixed(3)}`],
          more: [button("Align", () => compare(place.frame, hit))],
        }),
      );
      $("hits").replaceChildren(...cards);
      $("hits").ariaBusy = false;
      $("timing").textContent = hits.length ? `${counted(hits.length, "shot")} in ${Math.round(performance.now() - started)} ms` : "";
    }
  }
});
