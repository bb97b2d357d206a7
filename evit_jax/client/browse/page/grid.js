// The grid of results. Each card is fetched by itself, so a slow or damaged file holds up no other.

import { $, Outage, ask, download, showError } from "./server.js";

// A browser opens six connections to a host; this leaves some for a search and a download.
const AT_ONCE = 4;
const STEP = 30;

export class Grid {
  #list = $("grid");
  #more = $("more");
  #template = $("card").content.firstElementChild;
  #hits = [];
  #loading = new AbortController();
  #actions;

  /** `actions` has `view`, `like` and, if the index can be filtered, `folder`. */
  constructor(actions) {
    this.#actions = actions;
    this.#more.addEventListener("click", () => {
      showError("");
      this.#extend(STEP)[0].focus({ preventScroll: true });
    });
  }

  get shown() {
    return this.#list.childElementCount;
  }

  /** Those whose cards have been filled have their `photo`. */
  get hits() {
    return this.#hits;
  }

  show(hits, count) {
    this.#cancel();
    this.#hits = hits.map((hit) => ({ ...hit }));
    this.#list.replaceChildren();
    this.#extend(Math.max(count ?? 0, STEP));
  }

  #cancel() {
    this.#loading.abort();
    this.#loading = new AbortController();
  }

  /** Says it once, and takes away the cards that still wait, so that "Show more" tries them again. */
  #stop(outage) {
    this.#cancel();
    showError(outage.message, () => this.#more.click());
    while (this.#list.querySelector(".frame:empty")) this.#list.lastElementChild.remove();
    this.#more.hidden = false;
  }

  #extend(count) {
    const hits = this.#hits.slice(this.shown, this.shown + count);
    const cards = hits.map(() => this.#template.cloneNode(true));
    this.#list.append(...cards);
    this.#more.hidden = this.shown === this.#hits.length;
    const { signal } = this.#loading;
    const waiting = cards.entries();
    const work = async () => {
      for (const [row, card] of waiting) if (!signal.aborted) await this.#fill(card, hits[row], signal);
    };
    for (let worker = 0; worker < AT_ONCE; worker++) work();
    return cards;
  }

  async #fill(card, hit, signal) {
    const part = (name) => card.querySelector(`.${name}`);
    try {
      hit.photo ??= await ask("card", { params: { id: hit.id }, signal });
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Outage) return this.#stop(error);
      hit.photo = { path: hit.id, error: error.message };
    }
    const { path, date, picture, error } = hit.photo;
    const cut = path.lastIndexOf("/");
    const [folder, name] = [path.slice(0, Math.max(cut, 0)), path.slice(cut + 1)];
    part("name").textContent = name;
    part("detail").textContent = date?.slice(0, 10) ?? "";
    card.classList.toggle("failed", Boolean(error));
    part("frame").append(error || Object.assign(new Image(), { src: picture, alt: `View ${name}`, draggable: false }));
    part("folder").textContent = folder;
    part("folder").hidden = !folder;
    part("folder").disabled = !this.#actions.folder;
    part("like").ariaLabel = `More like this: ${name}`;
    part("download").ariaLabel = `Download ${name}`;
    const presses = {
      frame: () => this.#actions.view(this.#hits.indexOf(hit), part("frame")),
      folder: () => this.#actions.folder(folder),
      like: () => this.#actions.like({ id: hit.id, name, picture }),
      download: () => {
        showError("");
        download(hit.id, part("download")).catch((failure) => showError(`${name}: ${failure.message}`));
      },
    };
    // The second half of a double click would land on whatever the first has put there.
    for (const [name, press] of Object.entries(presses)) part(name).onclick = (event) => event.detail > 1 || press();
    part("frame").disabled = part("like").disabled = part("download").disabled = false;
  }
}
