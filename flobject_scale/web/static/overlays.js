// What the store says about the picture, laid over it.

import { $, boxOver, button, cure, element, go, here, latest, sentence, titleOf } from "./common.js";
import { searchFor } from "./picture.js";
import { ask, store } from "./server.js";

const LIKELY = 0.3;

// Each layer's question, and what to show of the answer.
const LAYERS = {
  objects: ["analyze", objects],
  objectness: ["analyze", (a) => ({ image: a.objectness_overlay, note: "Bright parts look like what moved on its own in the videos. A green box is one object." })],
  topics: ["analyze", (a) => ({ image: a.topics_overlay, note: "Each colour is one of the model's topics. Those of objects are warm, and those of scenery cool." })],
  motion: ["motion", motion],
  labels: ["parse", labels],
  boxes: ["detect", boxes],
};

function objects({ objects: found, objects_overlay: image, width, height }) {
  $("outlines").setAttribute("viewBox", `0 0 ${width} ${height}`);
  const outlines = found.map(({ outline, box }, number) => {
    const path = document.createElementNS($("outlines").namespaceURI, "path");
    path.setAttribute("d", outline.map((points) => `M${points.join(" ")}Z`).join(""));
    const onclick = () => searchFor(box);
    const onkeydown = ({ key }) => key === "Enter" && onclick();
    return Object.assign(path, { role: "button", tabIndex: 0, ariaLabel: `Search for object ${number + 1}`, onclick, onkeydown });
  });
  return { image, outlines, note: found.length ? "Each outline is an object. Click one to search." : "No object was found." };
}

function motion({ fields: [field], reason }) {
  if (!field) return { note: sentence(reason) };
  return { image: field.overlay, note: `Arrows show the likeliest motion: yellow for an object, and white for the scene and the camera. Mostly from ${titleOf(field.donor)}.` };
}

function labels({ overlay: image, shares, colours }) {
  const rest = 1 - Object.values(shares).reduce((sum, share) => sum + share, 0);
  const entries = [...Object.entries(shares).sort((a, b) => b[1] - a[1]).map(([name, share]) => [name, share, colours[name]]), ["none of these", rest]];
  const shown = entries.filter(([, share]) => share >= 0.005);
  return { image, note: legend(shown.map(([name, share, colour]) => [`${name} ${Math.round(100 * share)}%`, colour])) };
}

function boxes({ detections, width, height }) {
  const likely = detections.filter(({ score }) => score >= LIKELY);
  const names = [...new Set(likely.map(({ label }) => label))];
  const nodes = likely.toReversed().map(({ label, score, box }) => {
    const node = boxOver(box, width, height, element("span", {}, `${label} ${score.toFixed(2)}`));
    node.classList.toggle("roomy", box[1] > 0.08 * height);
    node.style.setProperty("--colour", `hsl(${40 + 137.5 * names.indexOf(label)} 95% 65%)`);
    return node;
  });
  return { nodes, note: likely.length ? `Each box has its class and the chance that it is right, from ${LIKELY} up.` : "None of the labelled classes was found." };
}

function legend(entries) {
  const items = entries.map(([text, colour]) => {
    const item = element("li", { className: "key" }, element("bdi", {}, text));
    item.style.setProperty("--colour", colour ?? "transparent");
    return item;
  });
  return element("ul", { className: "legend" }, ...items);
}

function draw({ image, nodes = [], outlines = [], note = "" }) {
  if (image && image !== $("overlay").src) {
    $("overlay").src = image;
    $("overlay").style.opacity = ($("fade").control.value = 100) / 100;
  }
  $("overlay").hidden = $("fade").hidden = !image;
  $("boxes").replaceChildren(...nodes);
  $("outlines").replaceChildren(...outlines);
  $("note").replaceChildren(note);
}

export const showOverlay = latest(async (signal, { frame, overlay: layer }) => {
  for (const chip of $("layers").children) {
    chip.ariaPressed = chip.value === layer;
    chip.classList.toggle("lacking", LAYERS[chip.value][0] in store.lacks);
  }
  if (!frame || !Object.hasOwn(LAYERS, layer)) {
    $("overlay").removeAttribute("src");
    return draw({});
  }
  const [question, view] = LAYERS[layer];
  if (store.lacks[question]) return draw({ note: cure(store.lacks[question]) });
  draw({ note: "Working…" });
  try {
    draw(view(await ask(question, { frame_id: frame }, signal)));
  } catch (error) {
    if (!signal.aborted) draw({ note: error.message && sentence(error.message) });
  }
});

for (const layer of Object.keys(LAYERS)) {
  const toggle = () => go({ ...here(), overlay: here().overlay !== layer && layer }, "replaceState");
  $("layers").append(button(sentence(layer), toggle, { value: layer }));
}
$("fade").oninput = ({ target }) => ($("overlay").style.opacity = target.value / 100);
