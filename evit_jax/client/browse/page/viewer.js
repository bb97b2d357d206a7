// The large view of one result. Its thumbnail shows at once, and gives way to a picture of the original.

import { $, ask, download } from "./server.js";

export class Viewer {
  #hits = [];
  #row = 0;
  #opener;
  #loading = new AbortController();

  constructor() {
    const steps = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
    addEventListener("keydown", (event) => {
      // Alt with an arrow is the browser's Back or Forward.
      if (!this.isOpen || !steps[event.key] || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#step(steps[event.key]);
    });
    $("previous").onclick = () => this.#step(-1);
    $("next").onclick = () => this.#step(1);
    $("close").onclick = (event) => event.detail > 1 || this.close();
    $("save").onclick = () =>
      download(this.#hits[this.#row].id, $("save")).catch((error) => ($("problem").textContent = error.message));
    $("viewer").addEventListener("close", () => {
      if (this.isOpen) return;
      this.#loading.abort();
      this.#opener.focus({ preventScroll: true });
    });
  }

  get isOpen() {
    return $("viewer").open;
  }

  /** `opener` gets the focus back. */
  open(hits, row, opener) {
    this.#hits = hits;
    this.#opener = opener;
    $("viewer").showModal();
    this.#show(row);
  }

  close() {
    $("viewer").close();
  }

  #step(by) {
    if (this.#hits[this.#row + by]) this.#show(this.#row + by);
  }

  async #show(row) {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    const hit = this.#hits[(this.#row = row)];
    // A disabled button would drop the focus.
    $("previous").ariaDisabled = String(row === 0);
    $("next").ariaDisabled = String(row === this.#hits.length - 1);
    $("stage").ariaBusy = "true";
    signal.onabort = () => ($("stage").ariaBusy = null);
    this.#draw(hit, {});
    const load = (route) => ask(route, { params: { id: hit.id }, signal });
    let large;
    try {
      // A held arrow key passes over photos without fetching them.
      await new Promise((resolve) => setTimeout(resolve, 80));
      hit.photo ??= await load("card");
      this.#draw(hit, {});
      large = await load("large");
    } catch (error) {
      large = { error: error.message };
    }
    if (signal.aborted) return;
    this.#draw(hit, large);
    $("stage").ariaBusy = null;
  }

  #draw(hit, large) {
    if (hit !== this.#hits[this.#row]) return;
    const { path = "", date = "", picture } = hit.photo ?? {};
    const place = `${this.#row + 1} of ${this.#hits.length.toLocaleString("en")}`;
    const score = hit.score === undefined ? "" : `similarity to the query ${hit.score.toFixed(3)}`;
    $("path").textContent = $("large").alt = path;
    $("facts").textContent = [date.replace("T", " ").slice(0, 16), place, score].filter(Boolean).join(" · ");
    $("problem").textContent = large.error && picture ? `Only the thumbnail is shown: ${large.error}` : large.error;
    $("large").hidden = !(large.picture || picture);
    if (!$("large").hidden) $("large").src = large.picture || picture;
  }
}
