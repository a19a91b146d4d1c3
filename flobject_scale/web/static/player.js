// Plays spans of sources in step. The controls are its own, since a converted clip's clock is not its source's.

import { button, clock, element } from "./common.js";
import { request } from "./server.js";

const LONGEST = 30; // seconds that the server converts at once
const LAST_FRAME = 0.03; // how far before a span's end to rest
const AHEAD = 0.06; // and to pause, so that the next shot never shows

// Each span has an `id` of a source or an upload, `start`, `end` and a `caption`. It plays from `from` into them.
export async function player(spans, from, signal) {
  const screens = await Promise.all(spans.map((span) => screenOf(span, signal)));
  const length = Math.min(...screens.map((screen) => screen.length));
  const [first] = screens;
  const last = Math.max(length - LAST_FRAME, 0);
  const position = () => first.video.currentTime - first.start;
  const seek = (time) => screens.forEach(({ video, start }) => (video.currentTime = start + Math.min(time, last) + 0.001));
  const pause = () => screens.forEach(({ video }) => video.pause());
  const start = () => screens.forEach(({ video }) => video.play().catch(() => {})); // refused if the dialog closes first
  const isOver = () => position() >= length - AHEAD - 0.01;

  const toggle = button("Pause", () => (first.video.paused ? (isOver() && seek(0), start()) : pause()), { className: "toggle" });
  const slider = element("input", { type: "range", min: 0, max: length, step: length / 100, ariaLabel: "Position" });
  const sound = button("Sound", () => (sound.ariaPressed = !(first.video.muted = !first.video.muted)), { hidden: !first.isDirect });
  slider.oninput = () => seek(Number(slider.value));
  for (const { video } of screens) video.onclick = toggle.onclick;

  function follow() {
    if (!first.video.paused && !first.video.seeking && position() >= length - AHEAD) {
      pause();
      seek(last);
    }
    toggle.textContent = first.video.paused ? (isOver() ? "Replay" : "Resume") : "Pause";
    slider.value = position();
    screens.forEach(({ time, video, start }, number) => (time.textContent = clock(spans[number].start + video.currentTime - start)));
  }
  const animate = () => signal.aborted || (follow(), requestAnimationFrame(animate));
  first.video.ontimeupdate = follow; // a hidden tab draws no frames
  seek(from);
  start();
  animate();
  const figures = screens.map(({ figure }) => figure);
  return [element("div", { className: figures.length > 1 ? "pair" : "" }, ...figures), element("div", { className: "slider" }, toggle, slider, sound)];
}

async function screenOf({ id, start, end, caption }, signal) {
  const video = element("video", { muted: true, playsInline: true, preload: "auto" });
  signal.addEventListener("abort", () => {
    URL.revokeObjectURL(video.src);
    video.removeAttribute("src");
    video.load();
  });
  const source = !id.startsWith("upload-") && (await request(`sources/${id}/playback`, {}, { signal })).video;
  const isDirect = Boolean(source) && (await loads(video, source));
  const isCut = !isDirect && end > start + LONGEST;
  if (!isDirect) {
    end = Math.min(end, start + LONGEST);
    const clip = await request(`sources/${id}/clip`, { start, end }, { signal, asFile: true });
    if (!(await loads(video, URL.createObjectURL(clip)))) throw new Error("This browser cannot play H.264.");
  }
  const time = element("output", { className: "clock" });
  const remark = element("span", {}, caption, !isDirect && ` (${isCut ? `the first ${LONGEST} s, ` : ""}converted, without sound)`);
  const figure = element("figure", {}, element("div", { className: "stage" }, video), element("figcaption", {}, time, remark));
  return { video, figure, time, isDirect, start: isDirect ? start : 0, length: end - start };
}

function loads(video, src) {
  return new Promise((resolve) =>
    Object.assign(video, { src, onloadeddata: () => resolve(video.videoWidth > 0), onerror: () => resolve(false) }),
  );
}
