// A run's state in words.

import { count, el, message, visible } from "./base.js";

// The server adds why a run has ended, as the terminal has said it.
const STATES = {
  starting: ["Starting", "The command is loading its libraries and checking its input."],
  preparing: ["Preparing", "This page waits for its first step."],
  training: ["Training", ""],
  stopped: ["Stopped", ""],
  "time-limit": ["Time limit", ""],
  failed: ["Failed", ""],
  killed: ["Killed", ""],
  finished: ["Finished", ""],
  unknown: ["Unknown", "The viewer does not answer."],
};

/** Returns the status of a run whose viewer does not answer. */
export const unknown = (status) => ({ ...status, state: "unknown", message: "", checkpoint: "" });

function roughly(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${count(seconds / 86_400)} days`;
}

function exactly(seconds) {
  const parts = [[Math.floor(seconds / 3600), "h"], [Math.floor(seconds / 60) % 60, "min"], [Number((seconds % 60).toFixed(3)), "s"]];
  return parts.filter(([amount]) => amount).flat().join(" ");
}

/** Returns the state, when the last step was, the share of the budget that is spent, and the last checkpoint. */
export function statusLine({ state, checkpoint, stepped_at, seconds_ago, budget }) {
  const ago = state === "unknown" ? "" : `${roughly(seconds_ago)} ago, `;
  return el("p.status", {},
    el(`strong.state.${state}`, {}, STATES[state][0]),
    stepped_at && el("span", {}, `Last step ${ago}at ${new Date(1000 * stepped_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}.`),
    budget && el("span.budget", {}, el("progress", { max: budget.seconds, value: budget.spent, ariaLabel: "Budget" }),
      `${Math.round((100 * budget.spent) / budget.seconds)}% of the budget of ${exactly(budget.seconds)}.`),
    checkpoint && el("span.checkpoint", {}, checkpoint));
}

/** Says why a run has ended, or what it waits for. A text that stays is left alone, so that it can be selected. */
export function explain(element, status) {
  const text = visible(status.message || STATES[status.state][1]);
  if (element.dataset.text !== text) element.replaceChildren(...message(text));
  element.dataset.text = text;
  element.hidden = !text;
  element.classList.toggle("failed", status.state === "failed");
}
