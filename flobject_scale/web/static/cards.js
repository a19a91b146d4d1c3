// The cards of sources, shots and hits.

import { address, boxOver, button, element, link, nameOf, sourceIdOf } from "./common.js";
import { checkbox } from "./chosen.js";
import { play } from "./dialogs.js";
import { request, shortName } from "./server.js";

const SOURCES_A_CALL = 100;

export function card({ place, thumbnail, source, name = nameOf(source), facts, badge, box, extras = [], actions = [] }) {
  const image = element("img", { src: thumbnail, alt: "", loading: "lazy" });
  const picture = element("span", { className: "picture" }, image, badge && element("span", { className: "badge" }, badge));
  if (box) image.onload = () => picture.append(outlined(box, image));
  const anchor = element(
    "a",
    { href: address("/", place), title: source },
    picture,
    element("span", { className: "name" }, name),
    name === nameOf(source) && folderOf(source),
    element("span", { className: "facts" }, ...facts.map((fact) => element("span", {}, fact))),
  );
  const bar = actions.length && element("div", { className: "actions" }, ...actions);
  return element("li", { className: "card" }, anchor, ...extras, bar);
}

// A card's picture is fitted into its frame, and so must its box be.
function outlined(box, { naturalWidth: width, naturalHeight: height }) {
  const fitted = element("span", { className: "fitted" }, boxOver(box, width, height));
  fitted.style.setProperty("--aspect", width / height);
  return fitted;
}

// Its end is shown, which is where files of one name differ.
export function folderOf(source) {
  const folder = shortName(source).replace(/[^/]*$/, "");
  return element("span", { className: "folder" }, element("bdi", { dir: "ltr" }, folder));
}

export function hitCard(hit, kept, { name, facts, badge, isInVideo = false, more = [] }) {
  const storedBox = hit.track_id ? undefined : hit.stored_box; // a track's thumbnail is its cut-out
  const place = hit.track_id ? { ...kept, object: hit.track_id } : { ...kept, frame: hit.frame_id, box: storedBox?.join() };
  const isStill = hit.time === null;
  const actions = [
    element("a", { href: address("/", place), ariaLabel: "More like this", title: "More like this" }, "Similar"),
    !isStill && playButton([hit.frame_id], () => play(hit)),
    !isStill && !isInVideo && link("Video", { source: sourceIdOf(hit.frame_id), at: hit.time }),
    ...more,
  ];
  return card({ ...hit, place, name, facts, badge, box: storedBox, extras: [checkbox(hit)], actions });
}

// It stays hidden until `offerPlaying` has found that the sources of these ids are within reach.
export function playButton(ids, onclick, text = "Play") {
  return button(text, onclick, { hidden: true, className: "play", value: ids.map(sourceIdOf).join() });
}

export async function offerPlaying(container, signal) {
  const buttons = [...container.querySelectorAll("button.play[hidden]")];
  const ids = [...new Set(buttons.flatMap(({ value }) => value.split(",")))];
  const reachable = [];
  while (ids.length) {
    reachable.push(...(await request("playable", { source_id: ids.splice(0, SOURCES_A_CALL) }, { signal })).source_ids);
  }
  for (const each of buttons) {
    if (each.value.split(",").every((id) => reachable.includes(id))) each.hidden = false;
    else each.replaceWith(element("span", { className: "soft", title: "The server cannot reach the file, or it has changed." }, "Moved"));
  }
}
