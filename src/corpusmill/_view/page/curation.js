// The page of a corpus's curation: each attribute with its threshold, and what would be kept if that moved.

import { card, count, el, go, link, plural, replaceState, state, tiles, visible, warning } from "./base.js";
import { binsBelow, thresholded } from "./charts.js";
import { clusterCard } from "./clusters.js";
import { ask } from "./server.js";

const KEEP_STOPS = Array.from({ length: 100 }, (_, n) => `${n + 1}%`);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const precise = (value) => String(Number(value.toPrecision(4)));

/** The choices in the address. One that is missing is the selection's own. */
function choices() {
  const { rules, near_duplicates, language, limits, attribute } = state();
  return { rules, near_duplicates, language, limits, attribute };
}

function switches(about) {
  const box = (name, title, isPossible) => el("label", {}, el("input", {
    type: "checkbox", id: name, checked: about.choices[name], disabled: !isPossible,
    onchange: (event) => go({ [name]: Number(event.target.checked) }),
  }), title);
  const { language } = about.choices;
  const found = about.languages.slice(0, 20).map(([code, n]) => [code, `${code} (${percent(n / about.documents)})`]);
  const options = new Map([["none", "any"], ...(language ? [[language, language]] : []), ...found]);
  const select = el("select", { id: "language", disabled: !found.length, onchange: () => go({ language: select.value }) },
    [...options].map(([value, title]) => el("option", { value, selected: value === (language || "none") }, title)));
  return el("div.switches", {}, box("rules", "Usual thresholds", about.has_rules && !about.has_rules_file),
    box("near_duplicates", "Drop near-duplicates", about.clusters !== null), el("label", {}, "Language", select));
}

function documents(title, found) {
  const entry = ({ source, text, value, tokens, shown }) => el("li.entry", {},
    el("small", {}, el("strong", {}, precise(value)), ` · ${visible(source)} · ${plural(tokens, "token")}`),
    el("p.prose.excerpt", { dir: "auto" }, visible(text.trim()), shown < tokens && "…"));
  return card(title, found.length ? el("ol.entries", {}, found.map(entry)) : el("p.muted", {}, "There are none."));
}

/** The controls of one threshold. `onChange` gets it as text, or null for the usual one. */
function controls(attribute, given, onChange) {
  const { name, edges, usual } = attribute;
  const stops = name === "keep" ? KEEP_STOPS : edges.map(String);
  const slider = el("input", { type: "range", id: "slider", min: 0, max: stops.length - 1, ariaLabel: `Threshold of ${name}`, oninput: () => set(stops[slider.value]) });
  const box = el("input", { type: "text", id: "limit", inputMode: "decimal", size: 8, onchange: () => set(box.value.trim().replace(",", ".") || null) });
  const display = (limit) => {
    box.value = limit ?? "";
    box.placeholder = usual.join(" or ") || "off";
    const number = parseFloat(limit ?? usual[0]);
    const place = name === "keep" ? (String(limit).includes("%") ? number : 100 * number) - 1 : binsBelow(edges, number);
    slider.value = Number.isNaN(number) ? (name.startsWith("max-") ? stops.length : 0) : Math.round(place);
    slider.ariaValueText = limit ?? box.placeholder;
  };
  const set = (limit) => {
    display(limit);
    onChange(limit);
  };
  display(given);
  const isRule = /^(min|max)-/.test(name);
  return el("div.threshold", {}, slider, el("label", {}, name === "keep" ? "Keep" : "Threshold", box),
    name !== "keep" && el("button", { id: "usual", onclick: () => set(null) }, "Usual"), isRule && el("button", { id: "off", onclick: () => set("off") }, "Off"));
}

export async function curationPage(main, signal) {
  const about = await ask("curation", { ...choices(), attribute: state().attribute ?? "min-words" }, signal);
  const cameFromGrid = document.activeElement.matches(".attribute");
  const { attributes, choices: { limits } } = about;
  const chosen = attributes.find(({ name }) => name === state().attribute) ?? attributes[0];
  const [figures, command, chart, problem, sides, grid] = [el("div"), el("code", { id: "command" }), el("div"), el("div"), el("div.cards"), el("div.attributes")];
  const clusters = el("div", { hidden: true });
  grid.append(...attributes.map((each) => el("a.card.attribute", { id: `attribute-${each.name}`, ariaCurrent: each === chosen ? "true" : null })));

  function show(kept) {
    const linesOf = ({ name, usual }) => {
      if (name === "keep") return kept.least_score === null ? [] : [kept.least_score];
      if (limits[name]) return limits[name] === "off" ? [] : [parseFloat(limits[name]) / (limits[name].endsWith("%") ? 100 : 1)];
      return about.choices.rules || name === "language-share" ? usual : [];
    };
    figures.replaceChildren(tiles([
      ["Documents kept", count(kept.documents), `${percent(kept.documents / about.documents)} of ${count(about.documents)}`],
      ["Tokens kept", count(kept.tokens), `${percent(kept.tokens / about.tokens)} of ${count(about.tokens)}`],
    ]));
    command.textContent = kept.command;
    problem.replaceChildren();
    attributes.forEach((attribute, number) => {
      const [small, lines] = [grid.children[number], linesOf(attribute)];
      const caption = lines.length ? `${lines.map(precise).join(" or ")} drops ${percent(kept.shares[attribute.name])}` : "off";
      small.href = link({ attribute: attribute.name });
      if (small.lastChild?.textContent !== caption) small.replaceChildren(el("strong", {}, attribute.name), thresholded(attribute, lines, true), el("small", {}, caption));
    });
    if (!chosen) return;
    chart.replaceChildren(thresholded(chosen, linesOf(chosen), false));
    sides.replaceChildren(documents("Just beyond the threshold", kept.dropped), documents("Just within it", kept.kept));
  }

  // While a slider is dragged, one request is on its way at a time, and the last position always gets one.
  let [isAsking, isBehind] = [false, false];
  const askKept = () => ask("kept", { ...choices(), attribute: chosen?.name }, signal);
  async function move(limit) {
    if (limit === null) delete limits[chosen.name];
    else limits[chosen.name] = limit;
    replaceState({ limits: Object.entries(limits).map((pair) => pair.join("=")).join(",") || "none" });
    isBehind = true;
    if (isAsking) return;
    for (isAsking = true; isBehind && !signal.aborted; ) {
      isBehind = false;
      await askKept().then(show, (error) => {
        for (const outdated of [figures, command]) outdated.replaceChildren();
        problem.replaceChildren(warning(error.message));
      });
    }
    isAsking = false;
    await showCluster().catch(() => {});
  }
  async function showCluster() {
    if (!about.clusters) return;
    clusters.replaceChildren(await clusterCard(about, choices(), signal));
    clusters.hidden = false;
  }

  const [kept] = await Promise.all([askKept(), showCluster()]);
  if (!chosen && about.clusters === null) return main.replaceChildren(...about.notes.map(warning));
  show(kept);
  const copy = el("button", { id: "copy", onclick: async () => {
    getSelection().selectAllChildren(command);
    copy.textContent = await navigator.clipboard?.writeText(command.textContent).then(() => "Copied", () => null) ?? "Press Ctrl+C";
  }, onblur: () => (copy.textContent = "Copy") }, "Copy");
  const basis = about.sampled < about.documents ? ` · drawn from ${plural(about.sampled, "document")}` : "";
  main.replaceChildren(...[
    about.notes.map(warning),
    el("div.cards", {},
      chosen && card([chosen.name, el("small", {}, `Beyond the threshold: ${chosen.wording}${basis}`)], chart, controls(chosen, limits[chosen.name], move), problem),
      el("div.stack", {}, figures, card("Choices", switches(about)),
        card(["Command", copy], command, el("p.muted", {}, "This page changes nothing. The command makes the selection.")))),
    chosen ? [sides, grid] : [], clusters,
  ].flat());
  if (cameFromGrid) document.getElementById("slider").focus();
}
