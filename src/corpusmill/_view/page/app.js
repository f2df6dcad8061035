// The entry point. It draws the page that the address names, and handles the keys that work on every page.

import { ask, el, go, link, message, state } from "./base.js";
import { rowsPage } from "./rows.js";
import { runPage } from "./run.js";
import { searchPage } from "./search.js";
import { summaryPage } from "./summary.js";
import { Toolbar } from "./toolbar.js";

const $ = (id) => document.getElementById(id);
const PAGES = { run: runPage, rows: rowsPage, summary: summaryPage, search: searchPage };
// Going to another page clears these keys of the state.
const CLEARED = { step: null, token: null, side: null, text: null };
const searchBox = $("search").firstElementChild;
let drawing = new AbortController();
let lastWorkingAddress = "#";
let about, toolbar, lastPage;

function showError(error) {
  const back = el("a", { href: lastWorkingAddress, onclick: () => setTimeout(draw) }, lastWorkingAddress === "#" ? "Go to the start" : "Go back");
  $("main").replaceChildren(el("div.card.error", { role: "alert" }, el("p", {}, message(error.message)), back));
}

function drawTabs(current) {
  const titles = { run: "Run", rows: "Rows", summary: about.kind === "hdf5" ? "Summary" : "Corpus" };
  if (about.kind !== "run") delete titles.run;
  // With a step, the row is counted within that step's batch, and means nothing on another page.
  const clearedRow = state().step ? { row: null } : {};
  $("tabs").replaceChildren(...Object.entries(titles).map(([page, title]) =>
    el("a", { href: link({ ...CLEARED, ...clearedRow, page }), ariaCurrent: page === current ? "page" : null }, title)));
}

async function drawWarnings(page, signal) {
  const isWanted = ["rows", "summary"].includes(page) && !state().step;
  const warnings = isWanted ? await ask("warnings", {}, signal) : [];
  $("warnings").replaceChildren(...warnings.map((text) => el("p.warning", {}, el("strong", {}, "Warning "), message(text))));
}

async function draw() {
  drawing.abort();
  const { signal } = (drawing = new AbortController());
  const requested = state().page;
  const isKnown = Object.hasOwn(PAGES, requested) && (requested !== "run" || about.kind === "run");
  const page = isKnown ? requested : about.kind === "run" ? "run" : "rows";
  drawTabs(page);
  toolbar.show(page);
  searchBox.value = state().text ?? "";
  document.body.ariaBusy = "true";
  try {
    if (page !== lastPage) scrollTo(0, 0);
    lastPage = page;
    await PAGES[page]($("main"), signal, toolbar);
    lastWorkingAddress = location.hash || "#";
    document.body.ariaBusy = "false";
    await drawWarnings(page, signal).catch(() => signal.aborted || $("warnings").replaceChildren());
  } catch (error) {
    if (signal.aborted) return;
    toolbar.setRows(0);
    showError(error);
    $("warnings").replaceChildren();
    document.body.ariaBusy = "false";
  }
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  if (searchBox.value.trim()) go({ ...CLEARED, page: "search", text: searchBox.value });
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape") event.target.blur?.();
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    searchBox.focus();
  } else if (!(event.shiftKey && event.key.startsWith("Arrow")) && toolbar?.press(event.key.toLowerCase())) {
    event.preventDefault();
  }
});

try {
  about = await ask("about");
  $("name").textContent = $("name").title = about.name;
  document.title = `${about.name} · corpusmill`;
  toolbar = new Toolbar($("toolbar"), about);
  addEventListener("hashchange", draw);
  draw();
} catch (error) {
  showError(error);
}
