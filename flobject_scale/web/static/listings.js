// The views that list things a page at a time. Each page has a title, items, whether more follow, and perhaps a lead.

import { $, counted, entitle, latest } from "./common.js";
import { offerPlaying } from "./cards.js";
import { duplicatesPage, matchesPage } from "./copies.js";
import { shotsPage, sourcesPage } from "./corpus.js";
import { groupsPage } from "./gallery.js";
import { store } from "./server.js";

function pagesOf({ view, source, clip }) {
  if (clip) return matchesPage;
  if (source) return shotsPage;
  if (view === "objects") return groupsPage;
  return view === "duplicates" ? duplicatesPage : sourcesPage;
}

// The history entry remembers how many pages were open, so that Back returns there.
export const showListing = latest(async (signal, place, from = 0) => {
  const pageOf = pagesOf(place);
  $("filter").hidden = pageOf !== sourcesPage;
  if (document.activeElement !== $("filter")) $("filter").value = place.filter ?? "";
  $("browse").ariaBusy = true;
  try {
    let pages = Math.max(history.state?.pages ?? 1, from + 1);
    for (let page = from; page < pages; page++) {
      const { title, lead = [], items, layout = "grid", more, isShort, remark } = await pageOf(place, page, signal);
      $("browse-title").replaceChildren(...title);
      $("summary").textContent = remark ?? `${counted(store.frames, "frame")} in ${store.store}`;
      if (!page) $("lead").replaceChildren(...lead);
      Object.assign($("listing"), { className: layout })[page ? "append" : "replaceChildren"](...items);
      if (from) items[0]?.querySelector("a")?.focus({ preventScroll: true });
      if (more && isShort) pages = Math.max(pages, page + 2);
      Object.assign($("more"), { hidden: !more, onclick: () => showListing(place, pages) });
    }
    history.replaceState({ ...history.state, pages }, "");
  } catch (error) {
    if (!signal.aborted && !from) for (const id of ["browse-title", "summary", "lead", "listing"]) $(id).replaceChildren();
    throw error;
  } finally {
    if (!signal.aborted) $("browse").ariaBusy = false;
  }
  entitle($("browse-title").textContent);
  if (!from) dispatchEvent(new Event("shown"));
  await offerPlaying($("listing"), signal);
});
