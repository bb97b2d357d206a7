// Turns what the user types, drops or presses into searches. A query is {words}, {file, name}, {id, name} or {}.

import { Grid } from "./grid.js";
import { $, Outage, ask, showError } from "./server.js";
import { Viewer } from "./viewer.js";

const filterFields = [...$("filters").querySelectorAll("input")];
const viewer = new Viewer();
const photos = (count) => `${count.toLocaleString("en")} photo${count === 1 ? "" : "s"}`;

// A browser writes its history to disk, so an entry holds only a number, and the view stays here.
// The large view's entry holds that number's negative.
const views = new Map();
let about, grid, current, searching;

async function find(query, filters, signal) {
  const { file, name, words, id } = query;
  if (file) return ask("search/photo", { params: { ...filters, name }, body: await read(file), signal });
  if (words) return ask("search/words", { params: { ...filters, words }, signal });
  if (id) return ask("search/like", { params: { ...filters, id }, signal });
  return about.sealed ? ask("newest", { params: filters, signal }) : { hits: [] };
}

async function read(file) {
  if (file.size > about.max_bytes) throw new Error(`${file.name}: it is too large: save a smaller copy`);
  return file.arrayBuffer().catch(() => {
    throw new Error(`${file.name}: it cannot be read: give a photo, not a folder`);
  });
}

async function search(query, { focus = false } = {}) {
  const filters = Object.fromEntries(filterFields.map((field) => [field.name, field.value.trim()]));
  const { signal } = begin();
  document.querySelector("main").ariaBusy = "true";
  $("query").hidden = false;
  $("invitation").hidden = true;
  $("status").textContent = "Searching…";
  const slow = setTimeout(() => {
    if (!signal.aborted) $("status").textContent = "Searching… The first search also loads the model.";
  }, 2000);
  try {
    const { hits, picture = query.picture } = await find(query, filters, signal);
    const number = 1 + Math.random();
    history[current && !viewer.isOpen ? "pushState" : "replaceState"](number, "");
    viewer.close();
    views.set(number, { query, filters, hits, picture, number });
    show(views.get(number));
    if (query.name) $("words").value = "";
    if (focus) $("title").focus({ preventScroll: true });
    scrollTo(0, 0);
  } catch (error) {
    if (signal.aborted) return;
    viewer.close();
    showError(error.message, error instanceof Outage ? () => search(query, { focus }) : undefined);
    settle(current?.hits.length ? "Nothing has changed: these are the earlier results." : "");
  } finally {
    clearTimeout(slow);
  }
}

function begin() {
  searching?.abort();
  showError("");
  if (current) current.shown = grid.shown;
  return (searching = new AbortController());
}

function show(view) {
  current = view;
  const { query, filters, hits, picture, shown } = view;
  const blank = !query.words && !query.name;
  $("title").textContent = blank ? (about.sealed ? "Newest" : "") : query.words ? `“${query.words}”` : `Like ${query.name}`;
  $("example").hidden = !picture;
  if (picture) $("example").src = picture;
  $("clear").hidden = blank && !Object.values(filters).some(Boolean);
  grid.show(hits, shown);
  settle(summary(view));
}

function settle(status) {
  document.querySelector("main").ariaBusy = null;
  $("status").textContent = status;
  $("query").hidden = !about.sealed && !current?.query.name;
  $("invitation").hidden = !$("query").hidden;
}

function summary({ query, filters, hits }) {
  const filtered = Object.values(filters).some(Boolean);
  if (!hits.length) return filtered ? "No photo passes these filters." : "The index holds no photos.";
  const count = `${photos(hits.length)}${filtered ? " within the filters" : ""}`;
  return query.words || query.name ? `${count}, best match first` : count;
}

function searchWith(file) {
  if (file) search({ file, name: file.name }, { focus: true });
}

function view(row, opener) {
  if (document.querySelector("main").ariaBusy) return;
  history.pushState(-current.number, "");
  viewer.open(grid.hits, row, opener);
}

/** A leading slash ties the path to the top of the archive. */
function showFolder(folder) {
  filterFields.find((field) => field.name === "path").value = `/${folder}`;
  search(current.query, { focus: true });
}

function clear(event) {
  event.preventDefault();
  $("search").reset();
  search({}, { focus: true });
}

function revisit(event) {
  // Forward into a large view that was closed: there is nothing to show again.
  if (event.state < 0) return history.back();
  viewer.close();
  if (event.state === current?.number && !document.querySelector("main").ariaBusy) return;
  begin();
  current = views.get(event.state);
  // There is none if the page has been loaded again since.
  if (!current) return clear(event);
  $("words").value = current.query.words ?? "";
  for (const field of filterFields) field.value = current.filters[field.name];
  show(current);
}

function listen() {
  $("search").addEventListener("submit", (event) => {
    event.preventDefault();
    const words = $("words").value.trim();
    // With no words, a change of filters keeps the photo that was searched with.
    search(words ? { words } : current?.query.name ? current.query : {});
  });
  for (const id of ["home", "clear"]) $(id).addEventListener("click", clear);
  for (const id of ["choose", "invitation"]) $(id).addEventListener("click", () => $("file").click());
  $("file").addEventListener("change", () => {
    searchWith($("file").files[0]);
    $("file").value = "";
  });
  // Enter presses a form's first button, which is disabled where the model reads no words.
  $("filters").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    $("search").requestSubmit();
  });
  addEventListener("paste", (event) => {
    if (event.clipboardData.files.length) event.preventDefault();
    searchWith(event.clipboardData.files[0]);
  });
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("drop").hidden = false;
  });
  addEventListener("dragleave", () => ($("drop").hidden = true));
  addEventListener("drop", (event) => {
    $("drop").hidden = true;
    if (event.dataTransfer.files.length) event.preventDefault();
    searchWith(event.dataTransfer.files[0]);
  });
  addEventListener("popstate", revisit);
  $("viewer").addEventListener("close", () => history.state < 0 && !viewer.isOpen && history.back());
}

async function start() {
  about = await ask("about");
  $("about").textContent = about.sealed ? `Sealed index · ${photos(about.photos)} · ${about.model}` : "Keyless index";
  $("words").disabled = $("go").disabled = Boolean(about.no_words);
  $("words").placeholder = about.no_words ? "Photos only" : "Describe a photo";
  $("reason").textContent = about.no_words;
  $("reason").hidden = !about.no_words;
  $("filters").hidden = !about.sealed;
  const like = (query) => search(query, { focus: true });
  grid = new Grid({ view, like, folder: about.sealed ? showFolder : undefined });
  listen();
  $("words").focus();
  await search({});
}

start().catch((error) => showError(error.message));
