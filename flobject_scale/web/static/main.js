// Shows what the address asks for, and looks after signing in, scrolling and the keyboard.

import "./asking.js";
import { $, complain, counted, element, entitle, go, here, latest, link, placeOf, sentence } from "./common.js";
import { chooseNone, update as showChosen } from "./chosen.js";
import { showFilters } from "./filters.js";
import { showListing } from "./listings.js";
import { showOverlay } from "./overlays.js";
import { checkPicture, showPicture } from "./picture.js";
import { showHits } from "./results.js";
import { refresh, request, store } from "./server.js";

const SUBJECT = ["frame", "text", "object", "clip", "source", "view"];

let shown = null;
let arrival = null; // what to do once the view is there

function only(...ids) {
  for (const id of ["sign-in", "browse", "results"]) $(id).hidden = !ids.includes(id);
  $("ask").hidden = $("sections").hidden = ids.includes("sign-in");
}

function stopAll() {
  $("dialog").close();
  for (const view of [showListing, showHits, showPicture, showOverlay, showFilters]) view.stop();
  shown = null;
}

const render = latest(async (signal) => {
  const [place, before, scroll] = [here(), shown, history.state?.scroll];
  const isSearch = Boolean(place.frame || place.text || place.object);
  const changed = (keys) => !before || keys.some((key) => String(before[key]) !== String(place[key]));
  complain("");
  await refresh(signal);
  $("sign-out").hidden = !store.has_token;
  if (changed(SUBJECT)) $("words").value = place.text ?? "";
  showChosen();
  showNotice(place);
  const facts = await checkPicture(place, signal).catch((error) => {
    if (error.status !== 404) throw error;
    return error;
  });
  if (changed(SUBJECT) || facts instanceof Error) {
    stopAll();
    for (const id of ["hits", "verdict", "listing", "lead", "browse-title", "summary"]) $(id).replaceChildren();
    $("more").hidden = true;
  }
  if (facts instanceof Error) return showGone(facts.message);
  shown = place;
  only(isSearch ? "results" : "browse");
  arrival = () => {
    const current = place.at && document.querySelector(".card.current");
    if (scroll !== undefined) scrollTo(0, scroll);
    else if (current) current.scrollIntoView({ block: "nearest" });
    else if (changed(SUBJECT)) scrollTo(0, 0);
    if (before && changed(SUBJECT) && !place.text) $(isSearch ? "results-title" : "browse-title").focus({ preventScroll: true });
  };
  if (!isSearch) return showListing(place);
  $("query").hidden = !facts || Boolean(place.text || place.object);
  if (facts && changed([...SUBJECT, "box"])) showPicture(place, facts);
  if (changed(["overlay", "frame"])) showOverlay(place);
  const others = Object.keys({ ...before, ...place }).filter((key) => key !== "overlay");
  if (changed(others) || !changed(["overlay"])) [showFilters, showHits].forEach((show) => show(place));
});

function showNotice({ frame, text, object, clip, by: chosen }) {
  const by = text ? "text" : (chosen ?? store.default_by);
  const count = store.unindexed[by] ?? (by === store.default_by ? store.frames : 0);
  const command = element("code", {}, `flobject index${by === store.default_by ? "" : ` --by ${by}`}`);
  $("notice").replaceChildren(`Searches miss ${counted(count, "frame")} that ${count === 1 ? "is" : "are"} not indexed yet. A run adds them as it goes, and so does `, command, ".");
  $("notice").hidden = !count || Boolean(!(frame || text || object || clip) && here().view);
}

function showGone(reason) {
  only();
  entitle("Gone");
  $("notice").replaceChildren(`That picture is gone. ${sentence(reason)}. `, link("Back to all sources", {}));
  $("notice").hidden = false;
}

function askForToken() {
  stopAll();
  only("sign-in");
  for (const id of ["hits", "listing", "lead"]) $(id).replaceChildren();
  $("notice").hidden = $("chosen").hidden = true;
  $("token").focus();
}

$("sign-in").onsubmit = latest(async (_, event) => {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${$("token").value.trim().replace(/[^ -~]/g, "?")}` };
  if ((await request("health", {}, { headers })).needs_token) throw new Error("That is not this server's token.");
  await request("session", {}, { method: "POST", headers });
  $("token").value = "";
  render();
});
$("sign-out").onclick = latest(async () => {
  await request("session", {}, { method: "DELETE" });
  chooseNone();
  askForToken();
});

$("filter").oninput = () => go({ filter: $("filter").value }, "replaceState");
$("problem").lastChild.onclick = () => complain("");

document.onclick = (event) => {
  const anchor = event.target.closest("a");
  if (anchor?.pathname !== "/" || event.ctrlKey || event.metaKey || event.shiftKey || $("ask").hidden) return;
  event.preventDefault();
  go(placeOf(anchor));
};

document.onkeydown = (event) => {
  if (event.target.matches("input:not([type=checkbox]), select") || event.ctrlKey || event.metaKey || event.altKey || $("dialog").open) return;
  const card = event.target.closest(".card");
  const cards = [...(card?.parentElement.querySelectorAll(".card") ?? [])];
  const columns = card ? getComputedStyle(card.parentElement).gridTemplateColumns.split(" ").length : 0;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (card && step) cards[cards.indexOf(card) + step]?.querySelector("a").focus();
  else if (card && event.key === "x") card.querySelector(".choice input")?.click();
  else if (event.key === "o") $("file").click();
  else if (event.key === "s") $("words").focus();
  else if (event.key === "/") ($("browse").hidden || $("filter").hidden ? $("words") : $("filter")).focus();
  else return;
  event.preventDefault();
};

let scrolling;
history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  clearTimeout(scrolling); // browsers limit how often the history may be written
  scrolling = setTimeout(() => arrival || history.replaceState({ ...history.state, scroll: scrollY }, ""), 150);
});
addEventListener("shown", () => {
  arrival?.();
  arrival = null;
});
for (const name of ["moved", "popstate"]) addEventListener(name, () => render());
addEventListener("signed-out", askForToken);
request("health").then(
  ({ needs_token: needsToken }) => (needsToken ? askForToken() : render()),
  (error) => complain(error.message),
);
