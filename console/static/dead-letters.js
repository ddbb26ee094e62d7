import { link, read, write } from "./api.js";
import { openConfirmation } from "./confirm.js";
import { cell, openMessage, textCell } from "./content.js";
import { h } from "./dom.js";
import { count, plural, time } from "./format.js";
import { field, fields, form, go, select } from "./forms.js";
import { once } from "./loading.js";
import { badge, button, card, code, empty, heading, linkButton, notice, stack, table } from "./parts.js";

const origin = ({ topic, queue, offset }) =>
  (topic === null ? "unknown" : `${topic}, queue ${queue}${offset === null ? "" : `, offset ${offset}`}`);

const open = (letter) => openMessage("Dead letter", letter, [
  ["From", origin(letter)],
  ["Stored", letter.timestamp && time(letter.timestamp)],
  ["Created", letter.created_at !== letter.timestamp && time(letter.created_at)],
  ["Died", time(letter.died_at)],
  ["Attempts", letter.attempts],
], letter.error && [h("h2", {}, "Error"), h("pre", {}, letter.error),
  letter.error_is_cut && notice("warn", "The error was cut here when it was stored."),
  letter.traceback && [h("h2", {}, "Traceback"), h("pre", {}, letter.traceback)]]);

// A Python traceback ends with what went wrong, and other errors begin with it.
function gist(error) {
  const lines = error.trim().split("\n");
  return lines[0].startsWith("Traceback (") ? lines.findLast((line) => /^\S/.test(line)) : lines[0];
}

const chosen = (ids) => (ids === "all" ? "Every dead letter that is still waiting" : ["The message ", code(ids[0])]);

const openResend = (group, ids) => openConfirmation({
  title: `Resend to ${group}`,
  question: h("div", {}, chosen(ids), " goes back to this group, with its attempts counted from 1. ",
    "An undecided transaction's message is committed instead, for every group."),
  confirm: "Confirm resend",
  async apply() {
    const report = await write("resend", { group, ids });
    return [
      notice(report.failed ? "warn" : "good", `Resent ${plural(report.resent, "message")}.`,
        report.resent_before > 0 && ` ${count(report.resent_before)} had been resent before.`,
        report.failed > 0 && ` ${count(report.failed)} failed.`),
      report.problems.length > 0 && h("pre", {}, report.problems.join("\n")),
    ];
  },
});

const openDismiss = (group, ids) => openConfirmation({
  title: `Dismiss for ${group}`,
  question: h("div", {}, chosen(ids), " leaves this list without being handled. It stays stored, and can still be resent singly."),
  confirm: "Confirm dismissal",
  async apply() {
    const { dismissed } = await write("dismiss", { group, ids });
    return notice(dismissed ? "good" : "warn", `Dismissed ${plural(dismissed, "message")}.`);
  },
});

async function list(values, signal) {
  const { letters, next } = await read("dead-letters", values, signal);
  if (!letters.length) return empty("No dead letters", `Nothing of ${values.group} waits to be resent.`);
  const actions = (letter) => [
    letter.resent ? badge("resent", "good") : [
      button("Resend", () => openResend(values.group, [letter.id])),
      " ",
      letter.dismissed ? badge("dismissed") : button("Dismiss", () => openDismiss(values.group, [letter.id])),
    ],
    " ",
    button("Open", () => open(letter)),
  ];
  return [
    card(null, table([
      ["Died", (letter) => time(letter.died_at)],
      ["Topic", (letter) => letter.topic ?? "–"],
      ["Key", (letter) => cell(letter.key, "short")],
      ["Body", (letter) => cell(letter.body, "short")],
      ["Error", (letter) => textCell(letter.error && gist(letter.error), "wide"), "whole"],
      ["Attempts", (letter) => count(letter.attempts), "number"],
      ["", actions, "number"],
    ], letters)),
    h("div", { class: "row end" },
      values.start && linkButton("First page", link("dead-letters", { ...values, start: null })),
      next && linkButton("Next", link("dead-letters", { ...values, start: next })),
      button("Dismiss all", () => openDismiss(values.group, "all")),
      button("Resend all", () => openResend(values.group, "all"), "primary")),
  ];
}

async function render({ group: asked, include_resent: resentToo, start }, signal) {
  const { groups_with_dead_letters: groups } = await read("names", {}, signal);
  const group = asked ?? groups[0];
  if (!group) return empty("No dead letters", "A message lands here when its handler rejects it, or its retries run out.");
  const controls = form(() => {}, fields(
    field("Group", select("group", group, [...new Set([...groups, group])].map((name) => [name, name]))),
    field("Show", select("include_resent", resentToo, [["", "Those waiting"], ["true", "Resent and dismissed too"]]))));
  controls.addEventListener("change", () => go("dead-letters", Object.fromEntries(new FormData(controls))));
  return [
    h("div", { class: "card padded" }, controls),
    once(() => list({ group, include_resent: resentToo, start }, signal)),
  ];
}

export const deadLettersPage = (values, signal) => stack(heading("Dead letters"), once(() => render(values, signal)));
