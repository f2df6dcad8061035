// The page of search results. The server searches for a moment, and says where the next request starts.

import { ask, card, el, link, oneLine, plural, state } from "./base.js";

const RESULTS_PER_PAGE = 30;
let lastSearch = {}; // The last search is shown again on coming back from one of its results.

function result({ before, match, after, source, target }) {
  const text = el("p.snippet", { dir: "auto" }, oneLine(before), el("mark", {}, oneLine(match)), oneLine(after));
  const label = target ? (target.file == null ? `Row ${target.row} · ${source}` : source) : `In no row: cut or left out · ${source}`;
  const href = target ? { href: link({ ...target, side: target.side || null, page: "rows", text: null }) } : {};
  return el("li", {}, el("a.entry", href, el("small", {}, oneLine(label)), text));
}

export async function searchPage(main, signal) {
  if (lastSearch.address === location.hash && lastSearch.isIdle) {
    main.replaceChildren(lastSearch.card);
    lastSearch.signal = signal;
    lastSearch.clicked?.scrollIntoView({ block: "center" });
    return;
  }
  const text = state().text ?? "";
  const thisSearch = { address: location.hash, signal };
  lastSearch = thisSearch;
  const [list, status] = [el("ol.entries"), el("small", { role: "status" })];
  const more = el("button", { hidden: true }, "Find more");
  let from = 0;
  const search = async () => {
    const wanted = list.childElementCount + RESULTS_PER_PAGE;
    more.hidden = true;
    thisSearch.isIdle = false;
    for (;;) {
      const found = await ask("search", { text, from }, thisSearch.signal);
      list.append(...found.hits.map(result));
      from = found.next;
      const isDone = from >= found.of;
      const progress = isDone ? "" : ` in the first ${Math.ceil((100 * from) / found.of)}%`;
      status.textContent = (list.childElementCount ? plural(list.childElementCount, "result") : "Nothing found") + progress;
      more.hidden = isDone || list.childElementCount < wanted;
      thisSearch.isIdle = isDone || !more.hidden;
      if (thisSearch.isIdle) return;
    }
  };
  more.onclick = () => search().catch((error) => (status.textContent = error.message));
  list.onclick = (event) => (thisSearch.clicked = event.target);
  thisSearch.card = card([el("bdi", {}, `“${oneLine(text)}”`), status], list, more);
  main.replaceChildren(thisSearch.card);
  await search();
}
