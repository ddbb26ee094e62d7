import { read } from "./api.js";
import { h } from "./dom.js";
import { bytes, sentence } from "./format.js";
import { live } from "./loading.js";
import { badge, card, code, empty, heading, muted, notice, stack, stats, table } from "./parts.js";

const ROLE_TONES = { leader: "good", follower: "", unreachable: "bad" };
const MEMBERSHIP_TONES = { joining: "accent", leaving: "accent", outside: "warn" };

const isChanging = ({ membership }) => membership === "joining" || membership === "leaving";

function health(brokers) {
  const leader = brokers.find((broker) => broker.leader);
  if (!leader) return ["No leader", "bad"];
  const inSync = brokers.filter((broker) => broker.in_sync).length;
  if (leader.replication === "sync" && inSync < leader.min_in_sync) return ["Too few in sync", "bad"];
  const ailing = (broker) => broker.problem || !["leader", "follower"].includes(broker.role) ||
    (broker.in_sync === false && !isChanging(broker));
  return brokers.some(ailing) ? ["Degraded", "warn"] : ["Healthy", "good"];
}

function replica(broker) {
  if (broker.leader || broker.in_sync === null) return muted("–");
  if (broker.in_sync) return badge("in sync", "good");
  return badge("out of sync", isChanging(broker) ? "" : "warn");
}

function groupCard(name, brokers) {
  const { replication, flush, read_only: readOnly } = brokers.find((broker) => broker.leader) ?? brokers[0];
  const columns = [
    ["Id", (broker) => broker.id],
    ["Address", (broker) => code(broker.address)],
    ["Role", (broker) => badge(broker.role, ROLE_TONES[broker.role] ?? "warn")],
    ["Membership", ({ membership }) => (membership ? badge(membership, MEMBERSHIP_TONES[membership]) : muted("–"))],
    ["Replica", replica],
    ["Behind", (broker) => bytes(broker.leader ? null : broker.lag_bytes), "number"],
    ["Log", (broker) => bytes(broker.log_end === null ? null : broker.log_end - broker.log_start), "number"],
    ["Free disk", (broker) => bytes(broker.free_disk_bytes), "number"],
    ["Version", (broker) => broker.version ?? "–"],
  ];
  const problems = brokers.filter((broker) => broker.problem).map((broker) =>
    h("li", {}, badge(`Id ${broker.id}`, broker.role === "unreachable" ? "bad" : "warn"), h("span", {}, `${sentence(broker.problem)}.`)));
  return card(name, [table(columns, brokers), problems.length > 0 && h("ul", { class: "findings" }, problems)],
    badge(...health(brokers)),
    readOnly && badge("read-only", "warn"),
    replication && muted(`replication ${replication}, flush ${flush}`));
}

function render({ brokers, missing_groups: missing }) {
  if (!brokers.length) return empty("No broker has registered", "Start one with ", code("keelmq broker"), ".");
  const groups = [...Map.groupBy(brokers, (broker) => broker.name)];
  const tones = groups.map(([, members]) => health(members)[1]);
  let overall = tones.includes("warn") ? ["Degraded", "warn"] : ["Healthy", "good"];
  if (missing.length || tones.includes("bad")) {
    overall = [tones.every((tone) => tone === "bad") ? "Down" : "Partly down", "bad"];
  }
  return [
    stats(
      ["Health", ...overall],
      ["Brokers up", `${brokers.filter((broker) => broker.role !== "unreachable").length} of ${brokers.length}`],
      ["Broker groups with a leader", `${brokers.filter((broker) => broker.leader).length} of ${groups.length + missing.length}`]),
    missing.map((name) => notice("bad", `Broker group ${name} holds queues, but none of its brokers is running.`)),
    groups.map(([name, members]) => groupCard(name, members)),
  ];
}

export const clusterPage = (_, signal) =>
  stack(heading("Cluster"), live(signal, async () => render(await read("cluster", {}, signal))));
