// The address holds all that is shown, so every result has its own URL. Controls change the address and nothing else.

import { $, address, api, askForToken, complain, counted, element, latest } from "./common.js";
import { LAYERS, showOverlay } from "./overlays.js";
import { showCorpus, showHits, showPicture } from "./views.js";

const BROWSERS_DECODE = /^image\/(jpeg|png|webp|gif|bmp)$/;
const OTHER_IMAGES = /\.(avif|heic|heif|hif|jfif|jp2|jpe|pgm|pnm|ppm|tiff?)$/i;

let store;
let shown = null;

const here = () => Object.fromEntries(new URLSearchParams(location.search));

function go(place, how = "pushState") {
  history.replaceState({ ...history.state, scroll: scrollY }, "");
  history[how](null, "", address("/", place));
  render();
}

const render = latest(async (signal) => {
  complain("");
  $("dialog").close();
  store = await api("store", {}, { signal });
  if (!$("by").length) $("by").append(...store.descriptors.map((name) => element("option", {}, name)));
  const place = here();
  const before = shown;
  const changed = (...keys) => !before || keys.some((key) => before[key] !== place[key]);
  shown = place;
  $("summary").textContent = `${counted(store.sources, "source")}, ${counted(store.frames, "frame")} in ${store.store}`;
  $("browse").hidden = Boolean(place.frame);
  $("results").hidden = !place.frame;
  if (place.frame) {
    if (changed("frame")) showPicture(place.frame);
    if (changed("frame", "by", "rerank") || !$("hits").children.length) showHits(store, place);
    showOverlay(store, place.frame, place.overlay);
  } else {
    showCorpus(place);
  }
  if (before && changed("frame", "source")) {
    scrollTo(0, 0);
    $(place.frame ? "results-title" : "browse-title").focus({ preventScroll: true });
  }
});

const search = latest(async (signal, file) => {
  if (!file || !store) return;
  if (file.size > store.upload_bytes) throw new Error(`${file.name} is over the limit of ${store.upload_bytes / 1e6} MB.`);
  const isImage = BROWSERS_DECODE.test(file.type)
    ? await createImageBitmap(file).then((bitmap) => !bitmap.close(), () => false)
    : OTHER_IMAGES.test(file.name) || !file.type;
  if (!isImage) throw new Error(`${file.name} is not a picture that can be read. Choose a JPEG, PNG, WebP, TIFF or HEIC file.`);
  const body = new FormData();
  body.append("image", file);
  const { frame_id: frame } = await api("uploads", {}, { method: "POST", body, signal });
  const { by, rerank, overlay } = here();
  shown = {};
  go({ frame, by, rerank, overlay });
});

function listenForPictures() {
  $("choose").onclick = $("drop").onclick = () => $("file").click();
  $("file").onchange = () => {
    search($("file").files[0]);
    $("file").value = "";
  };
  document.onpaste = (event) => search(event.clipboardData.files[0]);
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.dataTransfer.types.includes("Files"));
  };
  document.ondragleave = (event) => event.relatedTarget || document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    search(event.dataTransfer.files[0]);
  };
}

function listenForControls() {
  $("by").onchange = () => go({ ...here(), by: $("by").value });
  $("rerank").onchange = () => go({ ...here(), rerank: $("rerank").checked && "true" });
  $("filter").oninput = () => go({ filter: $("filter").value }, "replaceState");
  for (const layer of Object.keys(LAYERS)) {
    const onclick = () => go({ ...here(), overlay: here().overlay !== layer && layer }, "replaceState");
    $("layers").append(element("button", { value: layer, onclick }, layer[0].toUpperCase() + layer.slice(1)));
  }
  onpopstate = () => render();
  document.onclick = (event) => {
    const link = event.target.closest("a");
    if (link?.pathname !== "/" || event.ctrlKey || event.metaKey || event.shiftKey || !store) return;
    event.preventDefault();
    go(Object.fromEntries(new URLSearchParams(link.search)));
  };
}

function listenForKeys() {
  document.onkeydown = (event) => {
    if (event.target.matches("input:not([type=checkbox]), select") || event.ctrlKey || event.metaKey || event.altKey || $("dialog").open) return;
    const card = event.target.closest(".card");
    const cards = [...(card?.parentElement.children ?? [])];
    const columns = cards.filter((each) => each.offsetTop === cards[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (card && step) cards[cards.indexOf(card) + step]?.querySelector("a").focus();
    else if (event.key === "o") $("file").click();
    else if (event.key === "/" && !$("browse").hidden) $("filter").focus();
    else return;
    event.preventDefault();
  };
}

$("sign-in").onsubmit = latest(async (_, event) => {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${$("token").value.trim().replace(/[^ -~]/g, "?")}` };
  if ((await api("health", {}, { headers })).needs_token) throw new Error("That is not this server's token.");
  await api("session", {}, { method: "POST", headers });
  $("sign-in").hidden = true;
  render();
});

listenForPictures();
listenForControls();
listenForKeys();
api("health").then(
  ({ needs_token: needsToken }) => (needsToken ? askForToken() : render()),
  (error) => complain(error.message),
);
