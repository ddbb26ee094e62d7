import { link, read } from "./api.js";
import { chart, sparkline } from "./chart.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { filterBox } from "./forms.js";
import { live } from "./loading.js";
import {
  badge, button, card, code, empty, heading, linkButton, muted, named, pager, stack, stats, table,
} from "./parts.js";
import { openReset } from "./reset.js";
import { record } from "./series.js";

const outstandingOf = (group) => record(`outstanding ${group.name}`, group.clock_s, group.outstanding);
const lagOf = (group) => record(`lag ${group.name}`, group.clock_s, group.lag);
const deadCount = ({ name, dead }) =>
  (dead ? h("a", { href: link("dead-letters", { group: name }) }, badge(count(dead), "warn")) : count(dead));

const COLUMNS = [
  ["Group", (group) => named("group", group.name)],
  ["Topics", (group) => group.topics.map((name, index) => [index > 0 && ", ", named("topic", name)]), "wrap"],
  ["Members", (group) => (group.members ? badge(`${group.members} running`, "good") : badge("none", group.outstanding ? "warn" : ""))],
  ["Oldest unread", (group) => duration(group.oldest_unread_age), "number"],
  ["Lag", (group) => count(group.lag), "number"],
  ["Parked", (group) => count(group.parked), "number"],
  ["Outstanding", (group) => count(group.outstanding), "number"],
  ["Dead", deadCount, "number"],
  ["Recently outstanding", (group) => sparkline(outstandingOf(group))],
];

function renderList(answer, filter) {
  if (!answer.total && filter) return empty("No group matches", "Clear the filter to see them all.");
  if (!answer.total) {
    return empty("No consumer groups yet", "One appears when it first reads, as with ", code("keelmq consume TOPIC --group NAME"), ".");
  }
  answer.groups.forEach(lagOf); // A group's own page draws this too.
  return [card(null, table(COLUMNS, answer.groups)), pager("groups", answer, filter)];
}

export const groupsPage = ({ filter, page }, signal) =>
  stack(
    heading("Consumer groups", filterBox("groups", filter)),
    live(signal, async () => renderList(await read("groups", { filter, page }, signal), filter)));

const MEMBER_COLUMNS = [
  ["Client", (member) => member.client_id, "wrap"],
  ["Address", (member) => code(member.address)],
  ["Member id", (member) => code(member.id)],
];

function renderSharedGroup(group) {
  return [
    stats(
      ["Outstanding", count(group.outstanding)],
      ["Ready", count(group.ready)],
      ["Running", count(group.running)],
      ["Waiting for a retry", count(group.waiting)],
      ["Dead", count(group.dead), group.dead > 0 && "warn"],
      ["Oldest job", duration(group.oldest_unread_age)],
      ["Workers", count(group.members.length), !group.members.length && group.outstanding > 0 && "warn"]),
    card("Outstanding work", chart(["Outstanding", outstandingOf(group)])),
    card("Queues", table([
      ["Topic", (queue) => named("topic", queue.topic)],
      ["Queue", (queue) => queue.queue],
      ["Ready", (queue) => count(queue.ready), "number"],
      ["Running", (queue) => count(queue.running), "number"],
      ["Waiting", (queue) => count(queue.waiting), "number"],
      ["Oldest job", (queue) => duration(queue.oldest_unread_age), "number"],
    ], group.queues)),
    group.members.length > 0 && card("Workers", table(MEMBER_COLUMNS, group.members)),
  ];
}

function renderGroup(group) {
  if (group.shared) return renderSharedGroup(group);
  return [
    stats(
      ["Outstanding", count(group.outstanding)],
      ["Lag", count(group.lag)],
      ["Parked for a retry", count(group.parked)],
      ["Dead", count(group.dead), group.dead > 0 && "warn"],
      ["Oldest unread", duration(group.oldest_unread_age)],
      ["Members", count(group.members.length), !group.members.length && group.outstanding > 0 && "warn"]),
    card("Outstanding work", chart(["Outstanding", outstandingOf(group)], ["Lag", lagOf(group), "second"])),
    card("Queues", table([
      ["Topic", (queue) => named("topic", queue.topic)],
      ["Queue", (queue) => queue.queue],
      ["Owner", (queue) => (queue.owner ? [queue.owner.client_id, " ", muted(queue.owner.address)] : muted("nobody")), "wrap"],
      ["Committed", (queue) => count(queue.committed_offset), "number"],
      ["End", (queue) => count(queue.end_offset), "number"],
      ["Lag", (queue) => count(queue.lag), "number"],
      ["Oldest unread", (queue) => duration(queue.oldest_unread_age), "number"],
      ["Parked", (queue) => count(queue.parked), "number"],
    ], group.queues)),
    group.members.length > 0 && card("Members", table([
      ...MEMBER_COLUMNS,
      ["Queues", (member) => group.queues.filter(({ owner }) => owner?.id === member.id).length, "number"],
    ], group.members)),
  ];
}

export const groupPage = ({ name }, signal) =>
  stack(
    heading([muted("Group "), name],
      linkButton("Retries", link("waiting", { group: name })),
      linkButton("Dead letters", link("dead-letters", { group: name })),
      button("Reset offsets", () => openReset(name), "primary")),
    live(signal, async () => renderGroup(await read("group", { name }, signal))));
