// The corpus by source, and a video by its shots.

import { clock, counted, element, go, link, nameOf, soft, spanOf } from "./common.js";
import { card, hitCard } from "./cards.js";
import { ask } from "./server.js";

const SOURCES_A_PAGE = 48;
const SHOTS_A_CALL = 1000;
const FLAGS = {
  static: "hardly moves",
  rigid: "only the camera moves",
  black: "black",
  title: "a title",
  blurred: "blurred",
  dark: "dark",
  text: "overlaid text",
};

export async function sourcesPage(place, page, signal) {
  const offset = page * SOURCES_A_PAGE;
  const filter = place.filter?.includes("/") ? { contains: place.filter } : { named: place.filter };
  const { total, sources } = await ask("sources", { ...filter, offset, limit: SOURCES_A_PAGE }, signal);
  const items = sources.map((each) => card({ ...each, place: { source: each.id }, facts: [each.kind, counted(each.frames, "frame")] }));
  return { title: [counted(total, "source")], items, more: offset + sources.length < total };
}

export async function shotsPage(place, page, signal) {
  const [{ source, shots: parts, more }, shots] = await Promise.all([
    ask(`sources/${encodeURIComponent(place.source)}/shots`, { page }, signal),
    wholeShots(place.source, signal),
  ]);
  const items = parts.map((part) => {
    const shot = shots.find(({ end }) => part.time < end);
    const facts = shot ? [`${(part.end - part.start).toFixed(1)} s`, `motion ${shot.motion.toFixed(1)}`] : [];
    const name = `${part.approximate ? "about " : ""}${spanOf(part.start, part.end)}`;
    const item = hitCard(part, {}, { name, facts, badge: shot?.flags.join(", "), isInVideo: true });
    item.classList.toggle("current", part.start <= place.at && place.at < part.end);
    return item;
  });
  const title = [link("All sources", {}), ` / ${nameOf(source)}`];
  const lead = shots.length ? timeline(shots, place) : [];
  return { title, remark: source, lead, items, more, isShort: place.at >= (parts.at(-1)?.end ?? 0) };
}

async function wholeShots(id, signal) {
  const all = [];
  for (let more = true, shots; more; all.push(...shots)) {
    ({ shots, more } = await ask("shots", { source_id: id, offset: all.length, limit: SHOTS_A_CALL }, signal));
  }
  return all;
}

function timeline(shots, place) {
  const length = shots.at(-1).end;
  const briskest = Math.max(1, ...shots.map(({ motion }) => motion));
  const bars = shots.map(({ start, end, motion, flags }) => {
    const title = [spanOf(start, end), `motion ${motion.toFixed(1)}`, ...flags].join(", ");
    const onclick = () => go({ source: place.source, at: start + 0.001 }, "replaceState");
    const bar = element("button", { title, ariaLabel: title, onclick, tabIndex: -1 }, element("span"));
    bar.classList.add(...flags.map((flag) => `is-${flag}`));
    bar.classList.toggle("current", start <= place.at && place.at < end);
    Object.assign(bar.style, { left: `${(100 * start) / length}%`, width: `${(100 * (end - start)) / length}%` });
    bar.firstChild.style.height = `${8 + 92 * Math.sqrt(motion / briskest)}%`;
    return bar;
  });
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => element("span", {}, clock(share * length)));
  const keys = Object.entries(FLAGS).filter(([flag]) => shots.some(({ flags }) => flags.includes(flag)));
  return [
    element("div", { className: "timeline", role: "group", ariaLabel: "Timeline" }, ...bars),
    element("div", { className: "ticks soft" }, ...ticks),
    soft(
      `${counted(shots.length, "shot")}. A bar's height is its motion. `,
      ...keys.map(([flag, meaning]) => element("span", { className: `key is-${flag}` }, meaning)),
    ),
  ];
}
