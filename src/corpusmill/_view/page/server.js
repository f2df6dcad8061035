// Requests to the server, and watching that it is there and that its folder is the one on the page.

import { queryString, state } from "./base.js";

const LOOK_EVERY = 2000; // milliseconds
const PATIENCE = 10_000;
const STOPPED = "The viewer has stopped or cannot be reached, so this page may be out of date. Start it again with `corpusmill view`.";
const token = new URLSearchParams(location.search).get("token");

/**
 * It has the event "version" after each answer, and "look" at intervals, with any error as its detail.
 * "nearest" comes when a number was out of range, such as a row of a corpus that has shrunk.
 */
export const server = new EventTarget();
const announce = (name, detail) => server.dispatchEvent(new CustomEvent(name, { detail }));

/** The viewer is gone or refuses this page, so no other address would fare better. */
export class UnreachableError extends Error {}

/** Requests a route with the current layout, and throws the server's message if it fails. */
export async function request(route, extra = {}, signal = undefined) {
  const { seq_len, objective, packing, options, file, run } = state();
  const query = queryString({ seq_len, objective, packing, options, file, run, ...extra, token });
  let response;
  try {
    response = await fetch(`api/${route}?${query}`, { signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new UnreachableError(STOPPED);
  }
  if (response.headers.has("Corpusmill-Version")) announce("version", response.headers.get("Corpusmill-Version"));
  if (response.ok) return response;
  // A proxy in between answers with a page of its own.
  const { error, nearest } = await response.json().catch(() => ({}));
  signal?.throwIfAborted();
  if (nearest) announce("nearest", { error, nearest });
  throw error && response.status !== 403 ? new Error(error) : new UnreachableError(error ?? `${STOPPED} (Status ${response.status}.)`);
}

export async function ask(route, extra, signal) {
  const answer = await (await request(route, extra, signal)).json();
  signal?.throwIfAborted();
  return answer;
}

export async function keepLooking() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, LOOK_EVERY));
    announce("look", await ask("version", {}, AbortSignal.timeout(PATIENCE)).then(() => null, (error) => error));
  }
}

/** Asks a route again after each look, and gives `show` the answer, or null if there is none. */
export function follow(route, signal, show) {
  let isAsking = false;
  server.addEventListener("look", async ({ detail: error }) => {
    if (error) return show(null);
    if (isAsking) return;
    isAsking = true;
    const answer = await ask(route, {}, signal).catch(() => null);
    isAsking = false;
    if (!signal.aborted) show(answer);
  }, { signal });
}
