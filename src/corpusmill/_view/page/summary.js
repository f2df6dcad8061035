// The page that sums up a whole corpus, or a folder of HDF5 files.

import { card, count, el, oneLine, plural, scrolling, table, tiles } from "./base.js";
import { histogram } from "./charts.js";
import { ask } from "./server.js";

function account([title, lines]) {
  const total = lines.reduce((sum, [, , n]) => sum + n, 0);
  const rows = lines.map(([what, why, n]) =>
    [el("span", {}, what, el("span.muted", {}, ` ${why}`)), count(n), `${((100 * n) / (total || 1)).toFixed(1)}%`]);
  return [el("h2", {}, title, el("small", {}, count(total))), el("div.account", {}, table(rows))];
}

/** As columns, a long place would leave its reason no room in a narrow window. */
const problems = (rows) => el("ol.entries", {}, rows.map(([place, reason, detail]) =>
  el("li.entry", {}, el("small", {}, oneLine(place)), el("p.prose", {}, oneLine([reason, detail].filter(Boolean).join(": "))))));

export async function summaryPage(main, signal) {
  const summary = await ask("summary", {}, signal);
  const { of, mean, deviation, median, longest, sampled } = summary.histogram;
  const figures = `mean ${count(mean)} ± ${count(deviation)} · median ${count(median)} · longest ${count(longest)}`;
  const basis = sampled ? ` · from ${plural(sampled, of)}` : "";
  main.replaceChildren(tiles(summary.tiles), el("div.cards", {},
    card([`Tokens in a ${of}`, el("small", {}, figures + basis)], histogram(summary.histogram)),
    summary.accounts.length > 0 && el("section.card", {}, summary.accounts.flatMap(account)),
    summary.tables.filter(({ rows }) => rows.length).map(({ title, rows, is_list }) => card(title, scrolling(title, (is_list ? problems : table)(rows))))));
}
