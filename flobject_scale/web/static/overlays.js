// What the store says about the picture, laid over it.

import { $, api, cure, element, latest, titleOf } from "./common.js";

const LIKELY = 0.3;

// Each layer's question, and what to show of the answer.
export const LAYERS = {
  objects: ["analyze", (a) => ({ image: a.objects_overlay, note: a.objects.length ? "Each object has an outline of its own colour." : "No object was found." })],
  objectness: ["analyze", (a) => ({ image: a.objectness_overlay, note: "Bright parts look like what moved on its own in the videos." })],
  topics: ["analyze", (a) => ({ image: a.topics_overlay, note: "Object topics are warm, and scene topics cool." })],
  motion: ["motion", (a) => ({ image: a.fields[0].overlay, note: `Carried over from ${titleOf(a.fields[0].donor)}.` })],
  labels: ["parse", (a) => ({ image: a.overlay, note: largest(a.shares) })],
  boxes: ["detect", boxes],
};

function largest(shares) {
  const parts = Object.entries(shares).filter(([, share]) => share >= 0.01);
  return parts.sort((a, b) => b[1] - a[1]).map(([name, share]) => `${name} ${Math.round(100 * share)}%`).join(", ");
}

function boxes({ detections, width, height }) {
  const likely = detections.filter(({ score }) => score >= LIKELY);
  const shown = likely.length ? likely : detections.slice(0, 3);
  const labels = [...new Set(shown.map(({ label }) => label))];
  const nodes = shown.reverse().map(({ label, score, box: [x, y, w, h] }) => {
    const node = element("div", { className: y > 0.06 * height ? "roomy" : "" }, element("span", {}, `${label} ${score.toFixed(2)}`));
    const [left, top, across, down] = [x / width, y / height, w / width, h / height].map((share) => `${100 * share}%`);
    Object.assign(node.style, { left, top, width: across, height: down });
    node.style.setProperty("--colour", `hsl(${40 + 137.5 * labels.indexOf(label)} 95% 65%)`);
    return node;
  });
  return { nodes, note: likely.length ? `Boxes that score ${LIKELY} or more.` : `No box scores ${LIKELY}; these are the best.` };
}

let answers = new Map();

function draw({ image, nodes = [], note = "" }) {
  if (image) $("overlay").src = image;
  $("overlay").hidden = !image;
  $("boxes").replaceChildren(...nodes);
  $("fade").hidden = !image;
  $("note").replaceChildren(...[note].flat());
}

export const showOverlay = latest(async (signal, store, frameId, layer) => {
  for (const chip of $("layers").children) {
    chip.ariaPressed = chip.value === layer;
    chip.classList.toggle("lacking", LAYERS[chip.value][0] in store.lacks);
  }
  if (!Object.hasOwn(LAYERS, layer)) return draw({});
  const [question, view] = LAYERS[layer];
  if (store.lacks[question]) return draw({ note: cure(store.lacks[question]) });
  const key = `${question} ${frameId} ${store.commit}`;
  if (answers.size > 20) answers = new Map();
  try {
    if (!answers.has(key)) {
      draw({ note: "Working…" });
      answers.set(key, await api(question, { frame_id: frameId }, { signal }));
    }
    draw(view(answers.get(key)));
  } catch (error) {
    if (!signal.aborted) draw({ note: error.message });
  }
});

$("fade").oninput = ({ target }) => ($("overlay").style.opacity = target.value / 100);
