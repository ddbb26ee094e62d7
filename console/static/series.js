// The last minutes of one topic's or group's figure, as this tab has seen them.

const KEPT_S = 300;
const LONGEST_GAP_S = 15;
const MAX_SERIES = 500;

const kept = new Map();

export const forgetSeries = () => kept.clear();

// Adds a sample, and returns the series. A value of null is a gap.
export function record(name, clock, value) {
  const earlier = (kept.get(name) ?? []).filter((sample) => sample.clock < clock && sample.clock >= clock - KEPT_S);
  const last = earlier.at(-1);
  if (last && clock - last.clock > LONGEST_GAP_S) earlier.push({ clock: last.clock, value: null });
  const series = [...earlier, { clock, value }];
  kept.delete(name);
  kept.set(name, series);
  if (kept.size > MAX_SERIES) kept.delete(kept.keys().next().value);
  return series;
}

// A total that falls belongs to a topic that was made again.
export function rates(totals) {
  return totals.slice(1).map(({ clock, value }, index) => {
    const before = totals[index];
    const comparable = value !== null && before.value !== null && value >= before.value;
    return { clock, value: comparable ? (value - before.value) / (clock - before.clock) : null };
  });
}
