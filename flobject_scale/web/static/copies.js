// A clip's matches, and the spans that the corpus repeats.

import { address, counted, cure, element, imageOf, link, nameOf, report, soft, sourceIdOf, spanOf } from "./common.js";
import { card, playButton } from "./cards.js";
import { playTogether } from "./dialogs.js";
import { ask, store } from "./server.js";

const PAIRS_A_PAGE = 200;

const percent = (score) => `${Math.round(100 * score)}% alike`;

export async function matchesPage({ clip, source_id }, _, signal) {
  report("Looking for the clip…");
  const { matches } = await ask("match", { frame_id: clip, source_id }, signal).finally(() => report(""));
  const items = matches.map((match) => {
    const { source, start, end, query_start: first, query_end: last } = match;
    const id = sourceIdOf(match.frame_id);
    const spans = [{ id, start, end, caption: nameOf(source) }, { id: clip, start: first, end: last, caption: "Your clip" }];
    return card({
      place: { source: id, at: start },
      thumbnail: imageOf(match.frame_id),
      source,
      badge: match.ambiguous ? "same view, time unsure" : percent(match.score),
      facts: [spanOf(start, end), `your ${spanOf(first, last)}`],
      actions: [playButton([id], () => playTogether(`Your clip in ${nameOf(source)}`, spans), "Play beside your clip")],
    });
  });
  const lead = matches.length ? [] : [source_id ? soft("Your clip is not from this video. ", link("Look in all of them", { clip })) : soft("Your clip is from none of this store's videos.")];
  return { title: [matches.length ? "Your clip is from" : "No match"], remark: "", lead, items, layout: "grid wide" };
}

export async function duplicatesPage(_, page, signal) {
  if (store.lacks.duplicates) return { title: ["Duplicates"], lead: [cure(store.lacks.duplicates)], items: [] };
  const { pairs, more } = await ask("duplicates", { offset: page * PAIRS_A_PAGE, limit: PAIRS_A_PAGE }, signal);
  const groups = grouped(pairs);
  const lead = [soft(pairs.length ? "As they were last found. Nothing has been deleted." : "No source repeats another.")];
  return { title: ["Duplicates"], lead, items: groups.map(groupOf), layout: "rows", more };
}

const areCopies = ({ kind }) => kind === "whole" || kind === "identical";

// Copies with no file to keep are known as a group by the names that their pairs share.
function grouped(pairs) {
  const firsts = new Map();
  const keyOf = (pair) => {
    if (pair.keep || !areCopies(pair)) return pair.keep ?? pair;
    const first = firsts.get(pair.a) ?? firsts.get(pair.b) ?? pair;
    firsts.set(pair.a, first).set(pair.b, first);
    return first;
  };
  return [...Map.groupBy(pairs, keyOf).values()];
}

// The copies of one source, or one span that two share.
function groupOf(pairs) {
  const [{ keep, score, shared_by: sharers }] = pairs;
  const sides = pairs.flatMap((pair) => ["a", "b"].map((side, number) => sideOf(pair, side, "ba"[number])));
  const distinct = areCopies(pairs[0]) ? [...new Map(sides.map((side) => [side.source, side])).values()] : sides;
  const cards = distinct
    .sort((one, other) => (other.source === keep) - (one.source === keep))
    .map(({ source, reason, own, other }) => {
      const play = playButton([own.id, other.id], () => playTogether("Side by side", [own, other]), "Play side by side");
      return card({
        place: { source: own.id, at: own.start },
        thumbnail: address(`/api/sources/${own.id}/image`, { time: own.start === null ? null : own.start + Math.min((own.end - own.start) / 4, 5) }),
        source,
        badge: keep && (source === keep ? "keep" : "copy"),
        facts: [spanOf(own.start, own.end), reason].filter(Boolean),
        actions: own.start === null ? [] : [play],
      });
    });
  let title = `A span in ${counted(sharers, "source")}, ${percent(score)}`;
  if (keep) title = `${nameOf(keep)} and ${distinct.length === 2 ? "its copy" : `${distinct.length - 1} copies`}`;
  else if (areCopies(pairs[0])) title = `${distinct.length} copies, of which none is known to have all that the others have`;
  else if (pairs[0].b_reason) title = "Alike, but no copies";
  return element("li", {}, element("h2", {}, title), element("ul", { className: "grid" }, ...cards));
}

function sideOf(pair, side, opposite) {
  const [own, other] = [side, opposite].map((key) => ({
    id: pair[`${key}_id`],
    start: pair[`${key}_start`],
    end: pair[`${key}_end`],
    caption: nameOf(pair[key]),
  }));
  return { source: pair[side], reason: pair[`${side}_reason`], own, other };
}
