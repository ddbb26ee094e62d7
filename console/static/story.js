// What has become of a message in each group that reads its topic.

import { link } from "./api.js";
import { h } from "./dom.js";
import { plural, time } from "./format.js";
import { badge, facts, muted, named } from "./parts.js";

const STATES = {
  undelivered: ["not yet delivered", ""],
  delivered: ["delivered", "good"],
  waiting: ["waiting", "warn"],
  dead_lettered: ["dead-lettered", "bad"],
  passed: ["delivered or dead-lettered", ""],
};

function details(group, { state, attempt, due_at: due, behind, dead_letter: letter }) {
  const resent = letter === "resent" && " It was resent from the dead letters.";
  if (state === "waiting") {
    return [`for attempt ${attempt}`, behind === null ? due && `, due at ${time(due)}` : `, behind offset ${behind}`, ".", resent];
  }
  if (state !== "dead_lettered") return resent;
  return [
    attempt && `after ${plural(attempt, "attempt")}. `,
    letter === "dismissed" && "It was dismissed.",
    letter === "kept" && h("a", { href: link("dead-letters", { group }) }, "Show the dead letters"),
    resent,
  ];
}

export function story(message) {
  const entries = Object.entries(message.story).map(([group, delivery]) => [
    named("group", group),
    [badge(...STATES[delivery.state]), " ", muted(details(group, delivery)), delivery.error && h("pre", {}, delivery.error)],
  ]);
  return entries.length > 0 && [h("h2", {}, "In each group"), h("div", { class: "story" }, facts(entries))];
}
