// The groups of discovered objects and tracks.

import { counted, cure, element, link, soft } from "./common.js";
import { ask, store } from "./server.js";

const GROUPS_A_PAGE = 24;

export async function groupsPage(_, page, signal) {
  if (store.lacks.groups) return { title: ["Objects"], lead: [cure(store.lacks.groups)], items: [] };
  const groups = (await ask("groups", {}, signal)).groups.filter(({ hidden }) => !hidden);
  const [first, end] = [page * GROUPS_A_PAGE, (page + 1) * GROUPS_A_PAGE];
  const lead = [soft("Found without labels, and grouped by kind. Click one to search for it. A name with a question mark is the model's guess.")];
  return { title: [`${counted(groups.length, "group")} of objects`], lead, items: groups.slice(first, end).map(groupOf), layout: "groups", more: end < groups.length };
}

function groupOf({ id, name, guess, objects, tracks, sources, examples }) {
  const members = [objects && counted(objects, "object"), tracks && counted(tracks, "track")].filter(Boolean).join(" and ");
  const tiles = examples.map((key) =>
    link(element("img", { src: `/api/objects/${key}/image`, alt: `Search for an object of group ${id}`, loading: "lazy" }), { object: key }),
  );
  return element(
    "li",
    {},
    element("h2", {}, name || (guess ? element("i", {}, `${guess}?`) : `Group ${id}`)),
    soft(`${name || guess ? `Group ${id}: ` : ""}${members} in ${counted(sources, "source")}`),
    element("div", { className: "tiles" }, ...tiles),
  );
}
