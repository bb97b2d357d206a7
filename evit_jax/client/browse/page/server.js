// Requests to `evit browse`, and the line that shows what went wrong.

export const $ = (id) => document.getElementById(id);

const GONE = "evit browse does not answer: start it again, and open the new link that it prints";

/** A failure that the next request would meet too. */
export class Outage extends Error {}

/** Reads a route's answer with `read`, or throws an error whose message is for the user. */
export async function ask(route, { params = {}, body, signal, read = (answer) => answer.json() } = {}) {
  let answer;
  try {
    // The address is relative, so it carries the link's secret.
    answer = await fetch(`${route}?${new URLSearchParams(params)}`, { method: body ? "POST" : "GET", body, signal });
    if (answer.ok) return await read(answer);
  } catch {
    signal?.throwIfAborted();
    throw new Outage(GONE);
  }
  const problem = await answer.json().catch(() => ({}));
  const Failure = [403, 502].includes(answer.status) ? Outage : Error;
  throw new Failure(problem.detail ?? "evit browse failed: its terminal says why");
}

/** With `retry`, a button beside the message calls it. */
export function showError(message, retry) {
  $("error").textContent = message;
  $("retry").hidden = !retry;
  $("retry").onclick = retry;
}

const saving = new Set();

/** Fetched before it is saved, so that a failure can be shown and no download is labelled with the secret. */
export async function download(id, button) {
  if (saving.has(id)) return;
  saving.add(id);
  button.ariaBusy = "true";
  try {
    const link = await ask("original", { params: { id }, read: linkTo });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    // A small file has arrived before the second half of a double click.
    setTimeout(() => saving.delete(id), 1000);
  } catch (error) {
    saving.delete(id);
    throw error;
  } finally {
    button.ariaBusy = null;
  }
}

async function linkTo(answer) {
  const name = decodeURIComponent(answer.headers.get("Content-Disposition").split("''")[1]);
  return Object.assign(document.createElement("a"), { href: URL.createObjectURL(await answer.blob()), download: name });
}
