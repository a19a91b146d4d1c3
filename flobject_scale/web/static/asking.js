// The one search box: words that are typed, and a picture or a clip that is chosen, dropped or pasted.

import { $, complain, go, here, latest, report } from "./common.js";
import { filtersOf } from "./filters.js";
import { request, store } from "./server.js";

// Anything else is left to the server, which goes by a file's contents.
const NO_MEDIA = /^(audio\/|text\/(plain|html|csv)|application\/(pdf|json|.*zip|.*document))/;

// A search from a video's own page keeps to that video.
const keptFilters = () => filtersOf(here());

const upload = latest(async (signal, file) => {
  if (!file || $("ask").hidden) return;
  complain("");
  if (NO_MEDIA.test(file.type)) throw new Error(`${file.name} is not a picture or a clip.`);
  if (file.size > store.upload_bytes) throw new Error(`${file.name} is over the limit of ${store.upload_bytes / 1e6} MB.`);
  const body = new FormData();
  body.append("file", file);
  const onProgress = (share) => (share < 1 ? report(`Sending ${file.name}…`, share) : report(`Reading ${file.name}…`));
  onProgress(0);
  try {
    const { frame_id: id, kind } = await request("uploads", {}, { method: "POST", body, signal, onProgress });
    const { by, rerank, overlay } = here();
    go(kind === "clip" ? { clip: id, source_id: keptFilters().source_id } : { frame: id, ...keptFilters(), by, rerank, overlay });
  } catch (error) {
    throw new Error(error.message && `${file.name}: ${error.message}`);
  } finally {
    if (!signal.aborted) report("");
  }
});

// What is asked for later wins over an upload that is still under way.
for (const name of ["moved", "popstate"]) {
  addEventListener(name, () => {
    upload.stop();
    report("");
  });
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = $("words").value.trim();
  if (text) go({ text, ...keptFilters() });
  else complain("Type what to look for, or choose a picture or a clip.");
};
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  upload($("file").files[0]);
  $("file").value = "";
};
document.addEventListener("paste", ({ clipboardData: { files } }) => files.length && upload(files[0]));
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.dataTransfer.types.includes("Files"));
};
document.ondragleave = (event) => event.relatedTarget || document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  upload(event.dataTransfer.files[0]);
};
