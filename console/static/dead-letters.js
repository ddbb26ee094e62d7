import { link, read, write } from "./api.js";
import { cell, openMessage, textCell } from "./content.js";
import { h } from "./dom.js";
import { count, plural, time } from "./format.js";
import { act, dialogButtons, field, fields, form, go, openDialog, select } from "./forms.js";
import { once } from "./loading.js";
import { badge, button, card, empty, heading, linkButton, notice, stack, table } from "./parts.js";

const origin = ({ topic, queue, offset }) =>
  (topic === null ? "unknown" : `${topic}, queue ${queue}${offset === null ? "" : `, offset ${offset}`}`);

const open = (letter) => openMessage("Dead letter", letter, [
  ["From", origin(letter)],
  ["Stored", letter.timestamp && time(letter.timestamp)],
  ["Created", letter.created_at !== letter.timestamp && time(letter.created_at)],
  ["Died", time(letter.died_at)],
  ["Attempts", letter.attempts],
  ["Error", letter.error && h("pre", {}, letter.error)],
]);

function openResend(values, ids) {
  const outcome = stack();
  const confirm = button("Confirm resend", () => act(confirm, outcome, resend), "danger");
  const what = ids === "all" ? "Every dead letter that is still waiting goes" : "This message goes";
  const dialog = openDialog(`Resend to ${values.group}`,
    h("div", {}, `${what} back to this group, with its attempts counted from 1. `,
      "An undecided transaction's message is committed instead, for every group."),
    outcome, dialogButtons(confirm));

  async function resend() {
    const report = await write("resend", { group: values.group, ids });
    confirm.hidden = true;
    dialog.addEventListener("close", () => dispatchEvent(new HashChangeEvent("hashchange")));
    return [
      notice(report.failed ? "warn" : "good", `Resent ${plural(report.resent, "message")}.`,
        report.resent_before > 0 && ` ${count(report.resent_before)} had been resent before.`,
        report.failed > 0 && ` ${count(report.failed)} failed.`),
      report.problems.length > 0 && h("pre", {}, report.problems.join("\n")),
    ];
  }
}

async function list(values, signal) {
  const { letters, next } = await read("dead-letters", values, signal);
  if (!letters.length) return empty("No dead letters", `Nothing of ${values.group} waits to be resent.`);
  const actions = (letter) => [
    letter.resent ? badge("resent", "good") : button("Resend", () => openResend(values, [letter.id])),
    " ",
    button("Open", () => open(letter)),
  ];
  return [
    card(null, table([
      ["Died", (letter) => time(letter.died_at)],
      ["Topic", (letter) => letter.topic ?? "–"],
      ["Key", (letter) => cell(letter.key)],
      ["Body", (letter) => cell(letter.body)],
      ["Error", (letter) => textCell(letter.error)],
      ["Attempts", (letter) => count(letter.attempts), "number"],
      ["", actions, "number"],
    ], letters)),
    h("div", { class: "row end" },
      values.start && linkButton("First page", link("dead-letters", { ...values, start: null })),
      next && linkButton("Next", link("dead-letters", { ...values, start: next })),
      button("Resend all", () => openResend(values, "all"), "primary")),
  ];
}

async function render({ group: asked, include_resent: resentToo, start }, signal) {
  const { groups_with_dead_letters: groups } = await read("names", {}, signal);
  const group = asked ?? groups[0];
  if (!group) return empty("No dead letters", "A message lands here when its handler rejects it, or its retries run out.");
  const controls = form(() => {}, fields(
    field("Group", select("group", group, [...new Set([...groups, group])].map((name) => [name, name]))),
    field("Show", select("include_resent", resentToo, [["", "Those still waiting"], ["true", "Resent ones too"]]))));
  controls.addEventListener("change", () => go("dead-letters", Object.fromEntries(new FormData(controls))));
  return [
    h("div", { class: "card padded" }, controls),
    once(() => list({ group, include_resent: resentToo, start }, signal)),
  ];
}

export const deadLettersPage = (values, signal) => stack(heading("Dead letters"), once(() => render(values, signal)));
