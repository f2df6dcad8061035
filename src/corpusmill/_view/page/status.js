// A run's state in words.

import { count, el } from "./base.js";

const STATES = {
  preparing: ["Preparing", "This page waits for its first step."],
  training: ["Training", ""],
  stopped: ["Stopped", "The same command goes on from its last checkpoint."],
  killed: ["Killed", "The same command goes on from its last checkpoint."],
  finished: ["Finished", ""],
  unknown: ["Unknown", "The viewer does not answer."],
};

export function duration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${count(seconds / 86_400)} days`;
}

/** Returns the state, when the last step was, and the share of the budget that is spent. */
export function statusLine({ state, stepped_at, seconds_ago, budget }, advises = true) {
  const [title, advice] = STATES[state];
  const ago = state === "unknown" ? "" : `${duration(seconds_ago)} ago, `;
  return el("p.status", {},
    el(`strong.state.${state}`, {}, title),
    stepped_at && el("span", {}, `Last step ${ago}at ${new Date(1000 * stepped_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}.`),
    budget && el("span.budget", {}, el("progress", { max: budget.seconds, value: budget.spent, ariaLabel: "Budget" }),
      `${Math.round((100 * budget.spent) / budget.seconds)}% of the budget of ${duration(budget.seconds)}.`),
    advises && advice && el("span.muted", {}, advice));
}
