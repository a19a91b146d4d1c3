// The picture that is searched with, and drawing a box on it.

import { $, boxOver, go, here, imageOf, latest, link, titleOf } from "./common.js";
import { request } from "./server.js";

const LEAST_DRAG = 8; // pixels on the screen

let size; // in the pixels that its boxes are in

// It throws if the store no longer has the frame or track, or the server the upload.
export async function checkPicture({ frame, object }, signal) {
  const isTrack = /-t\d+$/.test(object);
  const id = frame ?? (isTrack ? object : object?.slice(0, object.lastIndexOf("-")));
  return id && request(`${id.startsWith("upload-") ? "uploads" : "frames"}/${encodeURIComponent(id)}`, {}, { signal });
}

export const showPicture = latest(async (signal, { frame, object, box }, facts) => {
  const src = frame ? imageOf(frame) : `/api/objects/${encodeURIComponent(object)}/image`;
  if ($("picture").getAttribute("src") !== src) $("picture").src = src;
  const origin = facts.source ? link(titleOf(facts), { source: facts.source_id, at: facts.time }, { title: facts.source }) : "Your picture";
  $("origin").replaceChildren(origin);
  $("tools").hidden = $("layers").hidden = !frame;
  $("whole").hidden = !box;
  $("drawn").replaceChildren();
  setDrawing(false);
  await $("picture").decode().catch(() => {});
  signal.throwIfAborted();
  size = [facts.width ?? $("picture").naturalWidth, facts.height ?? $("picture").naturalHeight];
  $("canvas").style.setProperty("--aspect", size[0] / size[1]);
  if (box) $("drawn").append(boxOver(box.split(",").map(Number), ...size));
});

export const searchFor = (box) => go({ ...here(), by: null, box: box?.map(Math.round).join() });

// A mouse can always draw. A finger scrolls, unless the button has been pressed.
function setDrawing(isOn) {
  $("draw").ariaPressed = isOn;
  $("canvas").classList.toggle("drawing", isOn);
}

$("draw").onclick = () => setDrawing($("draw").ariaPressed !== "true");
$("whole").onclick = () => searchFor(null);
$("canvas").onpointerdown = (down) => {
  if (!here().frame || down.button || (down.pointerType === "touch" && $("draw").ariaPressed !== "true")) return;
  const area = $("canvas").getBoundingClientRect();
  const within = ({ clientX: x, clientY: y }) =>
    [(x - area.left) / area.width, (y - area.top) / area.height].map((share, axis) => size[axis] * Math.min(Math.max(share, 0), 1));
  const dragging = new AbortController();
  let box;
  const follow = (move) => {
    if (Math.min(Math.abs(move.clientX - down.clientX), Math.abs(move.clientY - down.clientY)) < LEAST_DRAG) return;
    const [[x, y], [right, bottom]] = [within(down), within(move)];
    box = [Math.min(x, right), Math.min(y, bottom), Math.abs(right - x), Math.abs(bottom - y)];
    $("canvas").setPointerCapture(down.pointerId); // so that the drag ends in no click on an object
    $("drawn").replaceChildren(boxOver(box, ...size));
  };
  addEventListener("pointermove", follow, dragging);
  addEventListener("pointercancel", () => dragging.abort(), dragging);
  addEventListener("pointerup", () => (dragging.abort(), box && searchFor(box)), dragging);
};
