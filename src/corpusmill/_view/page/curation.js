// The page of a corpus's curation: each attribute with its threshold, and what would be kept if that moved.

import { card, count, el, go, link, plural, replaceState, state, tiles, warning } from "./base.js";
import { clusterCard } from "./clusters.js";
import { ask } from "./server.js";
import { controls, limitsText, neighbours, thresholded } from "./threshold.js";

/** Only all is 100%, and only none is 0%. */
const percent = (share) => (share > 0 && share < 0.0005 ? "under 0.1%" : share < 1 && share >= 0.9995 ? "over 99.9%" : `${(100 * share).toFixed(1)}%`);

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

/** A click that ends the typing of a threshold must not have its target moved away before the button is let go. */
async function endOfClick() {
  while (document.querySelector(":is(a, button, label):active")) await new Promise(requestAnimationFrame);
}

export async function curationPage(main, signal) {
  // A choice that the address lacks is the selection's own.
  const choices = Object.fromEntries(["rules", "near_duplicates", "language", "limits"].map((name) => [name, state()[name]]));
  const about = await ask("curation", { ...choices, attribute: state().attribute ?? "min-words" }, signal);
  const cameFromGrid = document.activeElement.matches(".attribute");
  const { attributes, choices: { limits } } = about;
  const chosen = attributes.find(({ name }) => name === state().attribute) ?? attributes[0];
  const [figures, command, chart, sides, grid] = [el("div"), el("code", { id: "command" }), el("div"), el("div.cards"), el("div.attributes")];
  const [problem, rulesProblem] = ["problem", "rules-problem"].map((id) => el("p.problem", { id, ariaLive: "polite" }));
  const clusters = el("div", { hidden: true });
  grid.append(...attributes.map((each) => el("a.card.attribute", { id: `attribute-${each.name}`, ariaCurrent: each === chosen ? "true" : null })));
  const linkCards = () => attributes.forEach(({ name }, number) => (grid.children[number].href = link({ attribute: name })));
  linkCards();
  addEventListener("statechange", linkCards, { signal });

  let drawnCuts = {};
  function show(kept) {
    figures.replaceChildren(tiles([
      ["Documents kept", count(kept.documents), `${percent(kept.documents / about.documents)} of ${count(about.documents)}`],
      ["Tokens kept", count(kept.tokens), `${percent(kept.tokens / about.tokens)} of ${count(about.tokens)}`],
    ]));
    command.textContent = kept.command;
    const { rules = "", ...others } = kept.problems;
    [rulesProblem.textContent, problem.textContent] = [rules, Object.values(others).join(" ")];
    attributes.forEach((attribute, number) => {
      const { name } = attribute;
      const cut = kept.cuts[name];
      if (JSON.stringify(cut) === JSON.stringify(drawnCuts[name])) return;
      const isGiven = name in limits && !(name in others);
      const caption = cut.limits.length || kept.shares[name] ? `${limitsText(attribute, cut.limits, isGiven)} drops ${percent(kept.shares[name])}` : name === "keep" ? "drops nothing" : "off";
      grid.children[number].replaceChildren(el("strong", {}, name), thresholded(attribute, cut, true), el("small", {}, caption));
    });
    drawnCuts = kept.cuts;
    if (!chosen) return;
    chart.replaceChildren(thresholded(chosen, kept.cuts[chosen.name], false));
    sides.replaceChildren(...neighbours(kept, signal));
  }

  // While a slider is dragged, one request is on its way at a time, and the last position always gets one.
  let catchingUp = null;
  const askKept = () => ask("kept", { ...choices, attribute: chosen?.name }, signal);
  async function catchUp() {
    for (let asked; asked !== choices.limits && !signal.aborted; ) {
      asked = choices.limits;
      await askKept().then((kept) => endOfClick().then(() => show(kept))).catch((error) => {
        for (const outdated of [figures, command]) outdated.replaceChildren();
        problem.textContent = error.message;
      });
    }
    catchingUp = null;
  }
  function move(limit) {
    if (limit === null) delete limits[chosen.name];
    else limits[chosen.name] = limit;
    choices.limits = Object.entries(limits).map((pair) => pair.join("=")).join(",") || "none";
    catchingUp ??= catchUp();
  }
  // Only now does the address change, since a browser ignores a page that changes it too often.
  async function rest() {
    if (state().limits === choices.limits) return;
    replaceState({ limits: choices.limits });
    await catchingUp;
    await showCluster().catch(() => (clusters.hidden = true));
  }
  async function showCluster() {
    if (!about.clusters) return;
    const asked = choices.limits;
    const section = await clusterCard(about, choices, signal);
    if (asked !== choices.limits) return;
    clusters.replaceChildren(section);
    clusters.hidden = false;
  }

  const [kept] = await Promise.all([askKept(), showCluster()]);
  if (!chosen && about.clusters === null) return main.replaceChildren(...[...Object.values(kept.problems), ...about.notes].map(warning));
  show(kept);
  const copy = el("button", { id: "copy", onclick: async () => {
    await catchingUp;
    getSelection().selectAllChildren(command);
    copy.textContent = await navigator.clipboard?.writeText(command.textContent).then(() => "Copied", () => null) ?? "Press Ctrl+C";
  }, onblur: () => (copy.textContent = "Copy") }, "Copy");
  const basis = about.sampled < about.documents ? ` · drawn from ${plural(about.sampled, "document")}` : "";
  const isUsual = about.choices.rules || chosen?.name === "language-share";
  main.replaceChildren(...[
    about.notes.map(warning),
    el("div.cards", {},
      chosen && card([chosen.name, el("small", {}, `Beyond the threshold: ${chosen.wording}${basis}`)], chart, controls(chosen, limits[chosen.name], isUsual, move, rest), problem),
      el("div.stack", {}, figures, card("Choices", switches(about), rulesProblem),
        card(["Command", copy], command, el("p.muted", {}, "This page changes nothing. The command makes a new selection.")))),
    chosen ? [sides, grid] : [], clusters,
  ].flat());
  if (cameFromGrid) document.getElementById("slider").focus();
}
