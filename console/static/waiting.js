// What is stored but not yet handed out: retries, delayed messages and open transactions.

import { link, read, write } from "./api.js";
import { openConfirmation } from "./confirm.js";
import { cell } from "./content.js";
import { h } from "./dom.js";
import { count, plural, time } from "./format.js";
import { field, fields, form, go, select, submit, topicField } from "./forms.js";
import { live, once } from "./loading.js";
import { button, card, code, empty, heading, linkButton, muted, named, notice, stack, table, tabs } from "./parts.js";

const MESSAGE_COLUMNS = [
  ["Message", ({ topic, id }) => h("a", { class: "clip wide mono", href: link("search", { topic, id, run: 1 }) }, id)],
  ["Topic", (row) => named("topic", row.topic)],
  ["Queue", (row) => row.queue],
  ["Key", (row) => cell(row.key)],
];

const openRetry = (group, topic, ids) => openConfirmation({
  title: `Retry now in ${group}`,
  question: h("div", {},
    ids === "all" ? `Every retry that waits${topic ? ` in ${topic}` : ""}` : ["The retry of ", code(ids[0])],
    " becomes due at once. It counts as an attempt, so a message that fails its last one is dead-lettered."),
  confirm: "Confirm retry",
  async apply() {
    const { retried } = await write("retry-now", { group, topic, ids });
    return retried ? notice("good", `Made ${plural(retried, "message")} due.`) : notice("warn", "No such retry was waiting.");
  },
});

const openCancel = (message) => openConfirmation({
  title: "Cancel a delayed message",
  question: h("div", {}, "The message ", code(message.id), ` of ${message.topic}, due at ${time(message.deliver_at)}, will never be delivered.`),
  confirm: "Confirm cancellation",
  async apply() {
    const { cancelled } = await write("cancel", { handle: message.handle });
    return cancelled ? notice("good", "It is cancelled.") : notice("warn", "Too late: it has been delivered.");
  },
});

const retryColumns = ({ group }) => [
  ["Offset", (retry) => count(retry.offset), "number"],
  ["Next attempt", (retry) => count(retry.attempt), "number"],
  ["Due", (retry) => (retry.behind === null ? time(retry.due_at) : muted(`after offset ${retry.behind}`))],
  ["", (retry) => retry.behind === null && button("Retry now", () => openRetry(group, retry.topic, [retry.id])), "number"],
];

const delayedColumns = () => [
  ["Due", (message) => time(message.deliver_at)],
  ["", (message) => button("Cancel", () => openCancel(message)), "number"],
];

const transactionColumns = () => [
  ["Producer group", (transaction) => transaction.group ?? "–"],
  ["Begun", (transaction) => time(transaction.timestamp)],
  ["Checks", (transaction) => count(transaction.checks), "number"],
  ["Next check", (transaction) => time(transaction.next_check_at)],
];

// Each is named for its call.
const VIEWS = new Map([
  ["retries", { label: "Retries", columns: retryColumns, none: "No retry is waiting" }],
  ["delayed", { label: "Delayed", columns: delayedColumns, none: "No delayed message is waiting" }],
  ["transactions", { label: "Transactions", columns: transactionColumns, none: "No transaction is open" }],
]);

async function list(show, values, signal) {
  const { columns, none } = VIEWS.get(show);
  const { rows, next } = await read(show, values, signal);
  const at = (start) => link("waiting", { show, ...values, start });
  return [
    rows.length ? card(null, table([...MESSAGE_COLUMNS, ...columns(values)], rows)) : empty(next || values.start ? "None on this page" : none),
    h("div", { class: "row end" },
      values.start && linkButton("First page", at(null)),
      next && linkButton("Next", at(next)),
      values.group && rows.length > 0 && button("Retry all now", () => openRetry(values.group, values.topic, "all"), "primary")),
  ];
}

function filtered(show, values, signal, groupField) {
  const controls = form((chosen) => go("waiting", { show, ...chosen }),
    fields(groupField, topicField(values.topic, { placeholder: "all" }), submit("Show", "")));
  controls.addEventListener("change", ({ target }) => target.name === "group" && controls.requestSubmit());
  return [h("div", { class: "card padded" }, controls), live(signal, () => list(show, values, signal))];
}

async function retries({ group: asked, topic, start }, signal) {
  const { groups } = await read("retry-groups", {}, signal);
  const group = asked ?? groups[0];
  if (!group) return empty("No consumer groups yet", "A message waits here after its handler has failed.");
  const choice = select("group", group, [...new Set([...groups, group])].map((name) => [name, name]));
  return filtered("retries", { group, topic, start }, signal, field("Group", choice));
}

export function waitingPage({ show: asked, group, topic, start }, signal) {
  const show = VIEWS.has(asked) ? asked : "retries";
  return stack(
    heading("Waiting", tabs([...VIEWS].map(([name, { label }]) => [label, link("waiting", { show: name, topic }), name === show]))),
    show === "retries" ? once(() => retries({ group, topic, start }, signal)) : filtered(show, { topic, start }, signal));
}
