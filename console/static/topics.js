import { link, read } from "./api.js";
import { chart, sparkline } from "./chart.js";
import { h } from "./dom.js";
import { bytes, compact, count, plural } from "./format.js";
import { filterBox } from "./forms.js";
import { live } from "./loading.js";
import {
  badge, button, card, code, empty, heading, linkButton, muted, named, notice, pager, stack, stats, table,
} from "./parts.js";
import { openSend } from "./send.js";
import { rates, record } from "./series.js";
import { openChangeTopic, openCreateTopic } from "./topic-changes.js";

const rateOf = (topic) => rates(record(`topic ${topic.name}`, topic.clock_s, topic.written));
const latest = (series) => compact(series.at(-1)?.value);

const SOURCES = { topic: "its own", broker: "the broker's default", dead_letters: "for dead letters", log: "the log's" };

const COLUMNS = [
  ["Topic", (topic) => [named("topic", topic.name), " ", topic.unreachable > 0 && badge(`${plural(topic.unreachable, "queue")} unreachable`, "bad")]],
  ["Broker groups", (topic) => topic.brokers.join(", "), "wrap"],
  ["Queues", (topic) => count(topic.queues), "number"],
  ["Messages kept", (topic) => count(topic.unreachable ? null : topic.kept), "number"],
  ["Retention", (topic) => topic.retention ?? "–", "number"],
  ["Archived", (topic) => bytes(topic.archived_bytes), "number"],
  ["Messages/s", (topic) => latest(topic.rate), "number"],
  ["Recent rate", (topic) => sparkline(topic.rate)],
];

function renderList(answer, filter) {
  if (!answer.total && filter) return empty("No topic matches", "Clear the filter to see them all.");
  if (!answer.total) return empty("No topics yet", "Create one above, or with ", code("keelmq topic create NAME"), ".");
  return [
    answer.stale && notice("warn", "The catalog of topics does not answer. These are the topics last known."),
    card(null, table(COLUMNS, answer.topics.map((topic) => ({ ...topic, rate: rateOf(topic) })))),
    pager("topics", answer, filter),
  ];
}

export const topicsPage = ({ filter, page }, signal) =>
  stack(
    heading("Topics", filterBox("topics", filter),
      button("Send a message", () => openSend()),
      button("Create a topic", openCreateTopic, "primary")),
    live(signal, async () => renderList(await read("topics", { filter, page }, signal), filter)));

function renderTopic(topic) {
  const rate = rateOf(topic);
  const away = Object.entries(topic.unreachable).map(([queue, broker]) => ({ queue: Number(queue), broker, away: true }));
  const queues = [...topic.queues, ...away].sort((a, b) => a.queue - b.queue);
  const browse = ({ queue }) => h("a", { href: link("messages", { topic: topic.name, queue }) }, "Browse");
  return [
    stats(
      ["Messages/s", latest(rate)],
      ["Messages kept", count(away.length ? null : topic.kept)],
      [topic.retention ? `Retention (${SOURCES[topic.retention_source]})` : "Retention", topic.retention ?? "–"],
      ["Archived", bytes(topic.archived_bytes)],
      away.length ? ["Queues reachable", `${topic.queues.length} of ${queues.length}`, "bad"] : ["Queues", count(queues.length)]),
    card("Messages written per second", chart(["Messages written per second", rate]), rate.length < 2 && muted("collecting samples…")),
    card("Queues", table([
      ["Queue", (queue) => queue.queue],
      ["Broker group", (queue) => queue.broker],
      ["First offset", (queue) => count(queue.start_offset), "number"],
      ["Next offset", (queue) => count(queue.end_offset), "number"],
      ["Messages kept", (queue) => count(queue.away ? null : queue.end_offset - queue.start_offset), "number"],
      ["", (queue) => (queue.away ? badge("unreachable", "bad") : browse(queue)), "number"],
    ], queues)),
  ];
}

export const topicPage = ({ name }, signal) =>
  stack(
    heading([muted("Topic "), name],
      linkButton("Newest messages", link("search", { topic: name, run: 1 })),
      linkButton("Live tail", link("tail", { topic: name })),
      button("Change", () => openChangeTopic(name)),
      button("Send a message", () => openSend(name), "primary")),
    live(signal, async () => renderTopic(await read("topic", { name }, signal))));
