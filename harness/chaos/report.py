"""A run's results: a table in Markdown, JSON, and a plot of send latency."""

import json
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from statistics import mean

from matplotlib.figure import Figure

from chaos.kafka_checker import longest_delivery_s

_COLOURS = {"acknowledged": "#2a7ab0", "unknown": "#e69500", "failed": "#c22f2f"}
_MOST_POINTS = 100_000
_ALWAYS_SHOWN_S = 0.1


def write(plan, timing, history, findings, kafka_history, kafka_findings, periods, failures):
    start = min(send.began for send in history.sends.values())
    for period in periods:
        period.began = period.began - start
        period.ended = period.ended - start
        period.calm_until -= start
    counts = {
        "sent": len(history.sends),
        **dict.fromkeys(_COLOURS, 0),
        **Counter(send.outcome for send in history.sends.values()),
        "cancelled": sum(history.cancels.values()),
        "cancelled_too_late": sum(not it for it in history.cancels.values()),
        "pool_leases": sum(map(len, history.leases.values())),
        **{name: len(messages) for name, messages in findings.items()},
    }
    work = Counter(send.work for send in history.sends.values() if send.outcome == "acknowledged")
    kafka_counts = {
        "sent": len(kafka_history.sends),
        **{name: len(messages) for name, messages in kafka_findings.items()},
    }
    delivery_s = longest_delivery_s(kafka_history)
    results = {
        "plan": {name: getattr(plan, name) for name in ("periods", "on", "off", "rate", "seed")},
        "timing": timing._asdict(),
        "messages": counts,
        "acknowledged": work,
        "kafka": kafka_counts | {"longest_delivery_s": delivery_s},
        "periods": [asdict(period) for period in periods],
        "failures": failures,
    }
    (plan.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    _plot(history, periods, start).savefig(plan.out / "latency.png", dpi=100)
    summary = "\n\n".join([_table(periods), _listed(counts), f"Acknowledged: {_listed(work)}"])
    summary += f"\n\nKafka: {_listed(kafka_counts)}; the longest delivery took {delivery_s:.1f} s"
    (plan.out / "results.md").write_text(summary + "\n")
    print("\n" + summary)
    print(*(f"FAILED: {failure}" for failure in failures), f"results in {plan.out}", sep="\n")


def _table(periods):
    rows = ["| fault | periods | with the leader | mean recovery, s | longest, s |"]
    rows[0] += " Kafka's mean, s | Kafka's longest, s |"
    rows.append("|---|---|---|---|---|---|---|")
    for name, same in _by_fault(periods):
        times = [period.recovery_s for period in same]
        kafka_times = [period.kafka_recovery_s for period in same]
        figures = (f"{of(each):.2f}" for each in (times, kafka_times) for of in (mean, max))
        hits = sum(period.hit_leader for period in same)
        rows.append(f"| `{name}` | {len(same)} | {hits} | {' | '.join(figures)} |")
    return "\n".join(rows)


def _listed(counts):
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def _by_fault(periods):
    return [(name, list(same)) for name, same in groupby(periods, lambda period: period.fault)]


def _plot(history, periods, start):
    figure = Figure(figsize=(14, 5), layout="constrained")
    axes = figure.subplots()
    for period in periods:
        axes.axvspan(period.began, period.ended, color="0.9", linewidth=0)
    ended = [send for send in history.sends.values() if send.ended is not None]
    stride = len(ended) // _MOST_POINTS + 1
    shown = [
        send
        for index, send in enumerate(ended)
        if index % stride == 0 or send.ended - send.began > _ALWAYS_SHOWN_S
    ]
    for outcome, colour in _COLOURS.items():
        sends = [send for send in shown if send.outcome == outcome]
        times = [send.began - start for send in sends]
        latencies = [max(0.1, (send.ended - send.began) * 1000) for send in sends]
        axes.scatter(times, latencies, s=2, color=colour, linewidths=0, label=outcome)
    faults = _by_fault(periods)
    names = axes.secondary_xaxis("top")
    middles = [(same[0].began + same[-1].ended) / 2 for _, same in faults]
    names.set_xticks(middles, [name for name, _ in faults], fontsize=8)
    names.tick_params(length=0, labelrotation=90 if len(faults) > 8 else 0)
    axes.set(yscale="log", xlabel="seconds (faults are shaded)", ylabel="send latency, ms")
    axes.margins(x=0)
    figure.legend(loc="outside lower right", ncols=len(_COLOURS), markerscale=5, frameon=False)
    return figure
