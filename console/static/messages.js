// Browsing one queue, and searching.

import { link, read } from "./api.js";
import { cell, openMessage, textCell } from "./content.js";
import { h } from "./dom.js";
import { bytes, plural, time } from "./format.js";
import {
  field, fields, form, go, input, instant, moment, number, positionFields, submit, topicField,
} from "./forms.js";
import { once } from "./loading.js";
import { badge, button, card, empty, heading, linkButton, muted, named, stack, table, tabs } from "./parts.js";
import { openSend } from "./send.js";
import { story } from "./story.js";

// Only a queued message has an offset.
const place = ({ offset, state }) => offset ?? badge(state, state === "cancelled" ? "" : "warn");

function open(message) {
  openMessage("Message", message, [
    ["Topic", message.topic],
    ["Queue", message.queue],
    [message.offset === null ? "State" : "Offset", place(message)],
    ["Time", time(message.timestamp)],
    ["Created", message.created_at !== message.timestamp && time(message.created_at)],
    ["Due", message.deliver_at && time(message.deliver_at)],
  ], story(message));
}

export const MESSAGE_COLUMNS = [
  ["Offset", place],
  ["Time", (message) => time(message.timestamp)],
  ["Key", (message) => cell(message.key)],
  ["Tag", (message) => textCell(message.tag)],
  ["Body", (message) => cell(message.body, "wide"), "whole"],
  ["Size", (message) => bytes(message.size), "number"],
  ["", (message) => button("Open", () => open(message)), "number"],
];

const VIEWS = [["Browse", "messages"], ["Search", "search"], ["Live tail", "tail"]];

export function messagesPage(name, topic, controls, results) {
  return stack(
    heading("Messages",
      tabs(VIEWS.map(([label, page]) => [label, link(page, { topic }), page === name])),
      button("Send a message", () => openSend(topic), "primary")),
    h("div", { class: "card padded" }, controls),
    results);
}

async function browse({ topic, queue = 0, position, offset, time: from }, signal) {
  const [{ messages, limit }, { queues }] = await Promise.all([
    read("browse", { topic, queue, position, offset, time: instant(from) }, signal),
    read("topic", { name: topic }, signal),
  ]);
  const held = queues.find((offsets) => offsets.queue === Number(queue));
  if (!messages.length) {
    const filled = queues.filter((offsets) => offsets.end_offset > offsets.start_offset).slice(0, 20);
    return empty("No messages here", filled.length
      ? ["These queues hold some: ", filled.map((offsets) => [h("a", { href: link("messages", { topic, queue: offsets.queue }) }, `queue ${offsets.queue}`), " "])]
      : "The topic is empty.");
  }
  const [first, last] = [messages[0].offset, messages.at(-1).offset];
  const at = (start) => link("messages", { topic, queue, position: "offset", offset: start });
  return [
    card(null, table(MESSAGE_COLUMNS, messages)),
    h("div", { class: "row end" },
      muted(`Offsets ${first} to ${last}`),
      first > held?.start_offset && linkButton("Older", at(Math.max(held.start_offset, first - limit))),
      last + 1 < held?.end_offset && linkButton("Newer", at(last + 1))),
  ];
}

export function browsePage(values, signal) {
  const controls = form((chosen) => go("messages", chosen), fields(
    topicField(values.topic, { required: true }),
    field("Queue", number("queue", values.queue ?? 0, { required: true })),
    positionFields("From", values, [["latest", "The latest"], ["earliest", "The earliest"]]),
    submit("Show")));
  return messagesPage("messages", values.topic, controls, values.topic
    ? once(() => browse(values, signal))
    : empty("Choose a topic and a queue", "Browsing moves no group's offsets."));
}

async function search({ topic, key, id, since, until }, signal) {
  const { messages, limit } = await read("search", { topic, key, id, since: instant(since), until: instant(until) }, signal);
  if (!messages.length) return empty("Nothing matches", "A key or an id must match exactly.");
  return [
    card(null, table([["Topic", (message) => named("topic", message.topic)], ["Queue", (message) => message.queue], ...MESSAGE_COLUMNS], messages)),
    muted(messages.length < limit ? `${plural(messages.length, "message")}, the newest first.` : `The newest ${limit}. Set Until to see older ones.`),
  ];
}

export function searchPage(values, signal) {
  const controls = form((chosen) => go("search", { ...chosen, run: 1 }), fields(
    topicField(values.topic, { placeholder: "all" }),
    field("Key", input("key", values.key)),
    field("Id", input("id", values.id)),
    field("Since", moment("since", values.since)),
    field("Until", moment("until", values.until)),
    submit("Search")));
  return messagesPage("search", values.topic, controls, values.run
    ? once(() => search(values, signal))
    : empty("Search by key, id or time", "Brokers read their logs backwards, so Since makes a search of a large log quicker."));
}
