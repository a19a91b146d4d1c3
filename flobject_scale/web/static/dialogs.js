// Playing a shot or two copies, and comparing a picture with an aligned hit.

import { $, element, imageOf, nameOf, sentence, soft, sourceIdOf, spanOf, titleOf } from "./common.js";
import { player } from "./player.js";
import { request } from "./server.js";

let asking;

async function open(title, waiting, content) {
  const message = soft(waiting);
  $("dialog-title").textContent = title;
  $("dialog-body").replaceChildren(message);
  $("dialog").showModal();
  asking?.abort();
  asking = new AbortController();
  try {
    message.replaceWith(...(await content(asking.signal)));
    $("dialog-body").querySelector("button, input")?.focus();
  } catch (error) {
    message.textContent = error.message && sentence(error.message);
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

export function play({ frame_id: frameId, source, time, start, end }) {
  const span = { id: sourceIdOf(frameId), start, end, caption: source };
  open(`${nameOf(source)}, ${spanOf(start, end)}`, "Opening the video…", (signal) => player([span], time - start, signal));
}

export function playTogether(title, spans) {
  open(title, "Opening the videos…", (signal) => player(spans, 0, signal));
}

export function compare(frameId, hit) {
  open(titleOf(hit), "Aligning…", async (signal) => {
    const { warped, width, height } = await request("align", { frame_id: frameId, other: hit.frame_id }, { signal });
    const own = element("img", { src: imageOf(frameId), alt: "Your picture" });
    const aligned = element("img", { src: warped, alt: "The hit, aligned with your picture" });
    const slider = element("input", { type: "range", min: 0, max: 100, value: 50, step: 5, ariaLabel: "How much is aligned" });
    const [fade, plain] = [[own, aligned], [element("img", { src: hit.thumbnail, alt: "The hit" })]].map((images) =>
      element("div", { className: "stage" }, ...images),
    );
    fade.style.setProperty("--aspect", width / height);
    plain.firstChild.onload = ({ target }) => plain.style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
    slider.oninput = () => (aligned.style.opacity = slider.value / 100);
    slider.oninput();
    const figures = [
      element("figure", {}, fade, element("label", { className: "slider" }, "Your picture", slider, "Aligned hit")),
      element("figure", {}, plain, element("figcaption", {}, "The hit as it is")),
    ];
    return [element("div", { className: "pair" }, ...figures)];
  });
}
