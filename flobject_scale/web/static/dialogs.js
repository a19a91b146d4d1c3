// Playing a shot, and comparing a hit with its alignment.

import { $, api, clock, element, imageOf, nameOf, titleOf } from "./common.js";

let asking;

async function open(title, waiting, content) {
  const message = element("p", { className: "soft" }, waiting);
  $("dialog-title").textContent = title;
  $("dialog-body").replaceChildren(message);
  $("dialog").showModal();
  asking = new AbortController();
  try {
    message.replaceWith(...(await content(asking.signal)));
    $("dialog-body").querySelector("video, input")?.focus();
  } catch (error) {
    message.textContent = error.message;
  }
}

$("dialog").addEventListener("close", () => {
  if ($("dialog").open) return; // again, already
  asking.abort();
  $("dialog-body").replaceChildren();
});
$("dialog").addEventListener("click", ({ clientX: x, clientY: y, target }) => {
  const { left, right, top, bottom } = $("dialog").getBoundingClientRect();
  if (target === $("dialog") && (x < left || x > right || y < top || y > bottom)) $("dialog").close();
});

export function play(hit) {
  open(`${nameOf(hit.source)}, ${clock(hit.start)} to ${clock(hit.end)}`, "Looking for the video…", async () => {
    const frame = await api(`frames/${hit.frame_id}`);
    if (!frame.video) throw new Error(`The server cannot reach ${hit.source}, or it has changed since it was extracted.`);
    const note = element("p", { className: "soft" }, hit.source);
    const video = element("video", { controls: true, muted: true, preload: "auto", poster: hit.thumbnail });
    const convert = () => {
      note.textContent = "This browser cannot play the source, so the server converts this shot.";
      Object.assign(video, { onloadeddata: null, autoplay: true, src: frame.clip });
      video.onerror = () => (note.textContent = "The server could not convert this shot just now.");
    };
    video.onerror = convert;
    video.onloadeddata = () => {
      if (!video.videoWidth) return convert();
      // The browser counts from the file's first timestamp, which need not be 0.
      const origin = Math.max(video.currentTime, video.buffered.length && video.buffered.start(0));
      Object.assign(video, { onloadeddata: null, currentTime: origin + hit.start });
      video.ontimeupdate = () => {
        if (video.currentTime < origin + hit.end) return;
        video.ontimeupdate = null;
        video.pause();
      };
      video.play().catch(() => {}); // it is refused if the dialog closes first
    };
    video.src = frame.video;
    return [element("div", { className: "stage" }, video), note];
  });
}

export function compare(frameId, hit) {
  open(titleOf(hit), "Aligning…", async (signal) => {
    const { warped, width, height } = await api("align", { frame_id: frameId, other: hit.frame_id }, { signal });
    const plain = element("img", { src: hit.thumbnail, alt: "The hit" });
    const aligned = element("img", { src: warped, alt: "The hit, aligned with your picture" });
    const slider = element("input", { type: "range", min: 0, max: 100, value: 100, step: 5, ariaLabel: "How much is aligned" });
    plain.style.aspectRatio = `${width} / ${height}`;
    $("dialog-body").style.setProperty("--aspect", width / height);
    slider.oninput = () => (aligned.style.opacity = slider.value / 100);
    slider.oninput();
    const figure = (caption, ...images) =>
      element("figure", {}, element("div", { className: "stage" }, ...images), caption);
    return [
      element(
        "div",
        { className: "pair" },
        figure(element("figcaption", {}, "Your picture"), element("img", { src: imageOf(frameId), alt: "" })),
        figure(element("label", { className: "slider" }, "Hit", slider, "Aligned"), plain, aligned),
      ),
    ];
  });
}
