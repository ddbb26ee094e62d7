// What needs attention first, and then the cluster's figures over time.

import { link, read } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { compact, count, sentence } from "./format.js";
import { live } from "./loading.js";
import { badge, card, heading, muted, named, notice, stack, stats, table, tabs } from "./parts.js";
import { showAttention } from "./watch.js";

const REFRESH_MS = 4000;
const RANGES = [["5 min", "300"], ["15 min", "900"], ["1 hour", "3600"]];
const TONES = { critical: "bad", warning: "warn" };

function finding({ severity, title, detail, page, group }) {
  const href = page && link(page, page === "group" ? { name: group } : { group });
  return h("li", {},
    badge(severity, TONES[severity]),
    h("div", {}, h(href ? "a" : "span", { href }, title), " ", muted(`${sentence(detail)}.`)));
}

function attention({ attention: shown, findings }) {
  if (!findings) return notice("good", "Nothing needs attention.");
  return card("Needs attention", h("ul", { class: "findings" }, shown.map(finding)),
    findings > shown.length && muted(`the first ${shown.length} of ${count(findings)}`));
}

function render(report) {
  const { now, history, cluster: { brokers } } = report;
  const series = (name) => history.map((point) => ({ clock: point.clock_s, value: point[name] }));
  const up = brokers.filter((broker) => broker.role !== "unreachable").length;
  showAttention(report);
  return [
    attention(report),
    stats(
      ["Written/s", compact(now.written_per_s)],
      ["Read/s", compact(now.read_per_s)],
      ["Outstanding", count(now.outstanding)],
      ["Dead letters", count(now.dead_letters), now.dead_letters > 0 && "warn"],
      ["Brokers up", `${up} of ${brokers.length}`, up < brokers.length && "bad"]),
    h("div", { class: "columns" },
      card("Messages per second", chart(["Written", series("written_per_s")], ["Read", series("read_per_s"), "second"])),
      card("Outstanding work", chart(["Outstanding", series("outstanding")], ["Lag", series("lag"), "second"])),
      card("Dead letters", chart(["Dead letters", series("dead_letters"), "warn"]))),
    h("div", { class: "columns" },
      report.topics.length > 0 && card("Busiest topics", table([
        ["Topic", (topic) => named("topic", topic.name), "wrap"],
        ["Written/s", (topic) => compact(topic.written_per_s), "number"],
        ["Kept", (topic) => count(topic.kept), "number"],
      ], report.topics, "slim")),
      report.groups.length > 0 && card("Groups with the most to do", table([
        ["Group", (group) => named("group", group.name), "wrap"],
        ["Members", (group) => count(group.members), "number"],
        ["Read/s", (group) => compact(group.read_per_s), "number"],
        ["Outstanding", (group) => count(group.outstanding), "number"],
      ], report.groups, "slim"))),
  ];
}

export const overviewPage = ({ last = "900" }, signal) =>
  stack(
    heading("Overview", tabs(RANGES.map(([label, seconds]) => [label, link("overview", { last: seconds }), seconds === last]))),
    live(signal, async () => render(await read("overview", { history_s: last }, signal)), REFRESH_MS));
