// The entry point. It draws the page that the address names, and handles the keys that work on every page.

import { el, go, keepingFocus, link, message, queryString, replaceState, state, visible, warning } from "./base.js";
import { comparePage } from "./compare.js";
import { curationPage } from "./curation.js";
import { rowsPage } from "./rows.js";
import { runPage } from "./run.js";
import { searchPage } from "./search.js";
import { UnreachableError, ask, keepLooking, server } from "./server.js";
import { summaryPage } from "./summary.js";
import { Toolbar } from "./toolbar.js";

const $ = (id) => document.getElementById(id);
const PAGES = { compare: comparePage, run: runPage, rows: rowsPage, summary: summaryPage, curation: curationPage, search: searchPage };
// Going to another page clears these keys of the state.
const CLEARED = { step: null, token: null, until: null, side: null, text: null };
const LAYOUT = ["seq_len", "packing", "objective"];
const searchBox = $("search").firstElementChild;
let drawing = new AbortController();
let working = null; // This is the last state that could be drawn of the folder as it is now.
let about, aboutRun, toolbar, lastPage, version, unreachable, dimming;

/** Returns the names in which the address differs from a state. */
const changedSince = (other, now = state()) => Object.keys({ ...other, ...now }).filter((name) => String(other[name]) !== String(now[name]));

/** Returns a link to another page than the one that has failed, or else a button that asks again. */
function wayOut(error) {
  if (working) return el("a", { href: `#${queryString(working)}` }, "Go back");
  const first = { row: 0, file: 0, run: 0, page: about?.pages[0], ...usualLayout() };
  const isAtStart = about ? !changedSince(first, { ...first, ...state() }).length : !state().run;
  return isAtStart || error instanceof UnreachableError ? el("button", { onclick: draw }, "Try again") : el("a", { href: "#" }, "Go to the start");
}

/** A layout that is refused gets a note at its field, and the page stays. Any other error takes its place. */
function showError(error) {
  if (error instanceof UnreachableError || (working && !changedSince(working).length)) working = null;
  const field = working && changedSince(working).find((name) => LAYOUT.includes(name) && state()[name]);
  if (field && !$("toolbar").hidden && working.page === state().page) {
    history.replaceState(null, "", `#${queryString(working)}`);
    $("refusal").replaceChildren(...message(`${error.message} The page keeps ${working[field] ?? about.layout[field]}.`));
    return draw();
  }
  toolbar?.setRows(0);
  $("main").replaceChildren(el("div.card.error", { role: "alert" }, el("p", {}, message(error.message)), wayOut(error)));
  $("warnings").replaceChildren();
  setBusy(false);
}

/** Asks what is being viewed. Among several runs, that is the chosen one. */
async function start(signal) {
  about = await ask("about", {}, signal);
  aboutRun = state().run;
  $("name").textContent = $("name").title = visible(about.name);
  document.title = `${about.name} · corpusmill`;
  $("search").hidden = !about.pages.includes("search");
  const titles = { compare: "Compare", run: "Run", rows: "Rows", summary: about.kind === "hdf5" ? "Summary" : "Corpus", curation: "Curation" };
  $("tabs").replaceChildren(...about.pages.filter((name) => titles[name]).map((name) => el("a", { id: `tab-${name}`, name }, titles[name])));
  toolbar = new Toolbar($("toolbar"), about);
}

/** A run decides its own layout. That of a corpus goes into the address, or a copy of it would open another row. */
const usualLayout = () => (about?.kind === "corpus" ? { ...about.layout, options: about.options } : {});

function linkTabs() {
  // With a step, the row is counted within that step's batch, and means nothing on another page.
  const clearedRow = state().step ? { row: null } : {};
  for (const tab of $("tabs").children) {
    tab.href = link({ ...CLEARED, ...clearedRow, page: tab.name });
    tab.ariaCurrent = tab.name === lastPage ? "page" : null;
  }
}

async function drawWarnings(page, signal) {
  const isWanted = ["rows", "summary"].includes(page) && !state().step;
  $("warnings").replaceChildren(...(isWanted ? await ask("warnings", {}, signal) : []).map(warning));
}

/** Only a long wait dims the page. A delayed transition would have it painted once more at each row. */
function setBusy(isBusy) {
  document.body.ariaBusy = String(isBusy);
  clearTimeout(dimming);
  if (isBusy) dimming = setTimeout(() => document.body.classList.add("waiting"), 300);
  else document.body.classList.remove("waiting");
}

async function draw() {
  drawing.abort();
  const { signal } = (drawing = new AbortController());
  setBusy(true);
  try {
    if (!about || aboutRun !== state().run) await start(signal);
    replaceState({ ...usualLayout(), ...state() });
    const page = about.pages.includes(state().page) ? state().page : about.pages[0];
    if (page !== lastPage) scrollTo(0, 0);
    lastPage = page;
    await keepingFocus(async () => {
      linkTabs();
      toolbar.show(page);
      if (document.activeElement !== searchBox) searchBox.value = state().text ?? "";
      await PAGES[page]($("main"), signal, { toolbar, about, version });
    });
    signal.throwIfAborted();
    working = state();
    setBusy(false);
    await drawWarnings(page, signal).catch(() => signal.aborted || $("warnings").replaceChildren());
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
}

server.addEventListener("version", ({ detail }) => {
  const before = version;
  version = detail;
  if (!before || before === version) return;
  const wasWaiting = about?.kind === "run" && !about.layout;
  if (!wasWaiting) $("notice").replaceChildren(el("p.notice", {}, `The folder or the viewer has changed. This page was drawn again at ${new Date().toLocaleTimeString()}.`));
  // What the viewer chose may not suit the new content, and what the user chose stays.
  const usual = Object.entries(usualLayout()).filter(([name, value]) => state()[name] === String(value));
  replaceState({ ...Object.fromEntries(usual.map(([name]) => [name, null])), token: null, until: null });
  about = working = null;
  $("main").replaceChildren();
  draw();
});

server.addEventListener("nearest", ({ detail: { error, nearest } }) => {
  if (!Object.entries(nearest).some(([name, value]) => name in state() && state()[name] !== String(value))) return;
  replaceState({ ...nearest, token: null, until: null });
  $("notice").append(el("p.notice", { role: "alert" }, `${error} This is the nearest.`));
  draw();
});

// The reason may change while the viewer is away: it stops, and then starts with another token.
server.addEventListener("look", ({ detail: error }) => {
  if (error && error.message !== unreachable) $("notice").replaceChildren(el("p.notice.stopped", { role: "alert" }, message(error.message)));
  if (!error && unreachable) {
    $("notice").querySelector(".stopped")?.remove();
    draw();
  }
  unreachable = error?.message;
  document.body.classList.toggle("unreachable", Boolean(error));
});

$("search").onsubmit = (event) => {
  event.preventDefault();
  if (searchBox.value.trim()) go({ ...CLEARED, ...(state().step && { row: null }), page: "search", text: searchBox.value });
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape") event.target.blur?.();
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    searchBox.focus();
  } else if (!(event.shiftKey && event.key.length > 1) && toolbar?.press(event.key.toLowerCase())) {
    event.preventDefault();
  }
});

addEventListener("statechange", () => {
  linkTabs();
  if (document.body.ariaBusy === "false") working &&= state();
});

addEventListener("hashchange", () => {
  if (!unreachable) $("notice").replaceChildren();
  $("refusal").replaceChildren();
  draw();
});
draw();
keepLooking();
