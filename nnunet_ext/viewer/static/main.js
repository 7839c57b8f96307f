// Keeps the page in step with its address, and with the files that the server shows.

import { changeDetector, linkToSlide, readAddress } from "./address.js";
import { Cohort } from "./cohort.js";
import { byId } from "./elements.js";
import { notices, problems } from "./messages.js";
import { Turns, about, ask } from "./server.js";
import { SlidePage } from "./slide.js";

const WATCH_MILLISECONDS = 2000;
const turns = new Turns();
const slideHasChanged = changeDetector();
let cohort = null;
let slidePage = null;
// The server's versions of what the page shows. It is null while that loads.
let shown = null;

const slideName = () => readAddress().get("slide") ?? "";

function follow() {
  const name = slideName();
  byId("cohort-page").hidden = Boolean(name);
  byId("all-slides").hidden = byId("neighbours").hidden = !name;
  byId("all-slides").href = linkToSlide(null);
  document.title = byId("title").textContent = name || (cohort?.title ?? "nnunet-ext");
  cohort?.follow();
  slidePage?.follow();
}

function closeSlide() {
  slidePage?.close();
  slidePage = null;
}

// Loads the table if it has changed, and the slide.
async function load() {
  const [name, isLatest] = [slideName(), turns.take()];
  let versions = {};
  shown = null;
  closeSlide();
  problems.clear();
  follow();
  try {
    versions = await ask("versions", { slide: name, look: "" });
    const slide = { name, version: versions.result, hasScan: !versions.problem };
    const table = versions.table === cohort?.version ? null : await ask("cohort");
    const description = slide.version && (await ask("slide", about(slide)));
    if (!isLatest()) return;
    if (table) cohort = new Cohort(table, versions.table);
    problems.say("slide", versions.problem);
    if (description) slidePage = new SlidePage({ ...slide, ...description }, cohort.warningsAbout(name));
    follow();
  } catch (error) {
    if (isLatest()) problems.say("server", error.message);
  } finally {
    if (isLatest()) shown = versions;
  }
}

async function loadIfChanged() {
  const before = shown;
  const now = await ask("versions", { slide: slideName() }).catch((error) => error);
  if (shown !== before) return;
  problems.say("watching", now instanceof Error ? now.message : null);
  if (now instanceof Error || JSON.stringify(now) === JSON.stringify(before)) return;
  if (before.result && now.result !== before.result) {
    const time = new Date().toLocaleTimeString();
    notices.say("result", `This slide's result changed on disk at ${time}, so the page was loaded again.`);
  }
  await load();
}

async function watch() {
  if (shown && !document.hidden) await loadIfChanged();
  setTimeout(watch, WATCH_MILLISECONDS);
}

function onAddress() {
  if (!slideHasChanged(slideName())) return follow();
  notices.clear();
  load();
}

byId("retry").onclick = load;
addEventListener("hashchange", onAddress);
onAddress();
watch();
