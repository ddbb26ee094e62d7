"""The call behind the overview page."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from keelmq.client import ClusterStatus
from keelmq.console.attention import Finding, find_all
from keelmq.console.calls import PAGE_SIZE, ApiCall
from keelmq.console.history import KEPT_S, Point, point_of
from keelmq.console.survey import take_survey
from keelmq.console.viewers import Viewer

_TOP = 5


@dataclass(frozen=True)
class Report:
    cluster: ClusterStatus
    attention: list[Finding]  # These are the first of `findings`.
    findings: int
    now: Point
    history: list[Point]
    topics: list[dict[str, Any]]  # These are the busiest.
    groups: list[dict[str, Any]]  # These have the most outstanding.


class Overview(ApiCall):
    history_s: Annotated[float, Field(ge=0, le=KEPT_S)] = KEPT_S

    async def answer(self, viewer: Viewer) -> Report:
        async with viewer.surveying:
            survey = await take_survey(viewer.mq.admin)
            history = viewer.history
            history.add(survey)
        findings = find_all(survey, history)
        now = point_of(survey)
        topics: list[dict[str, Any]] = []
        groups: list[dict[str, Any]] = []
        if survey.work:
            last = history.points[-1]
            now = replace(now, written_per_s=last.written_per_s, read_per_s=last.read_per_s)
            topics = [
                {
                    "name": topic.name,
                    "written_per_s": history.rates.written.get(topic.name),
                    "kept": sum(queue.end_offset - queue.start_offset for queue in topic.queues),
                }
                for topic in survey.work.topics
            ]
            groups = [
                {
                    "name": group.name,
                    "read_per_s": history.rates.read.get(group.name),
                    "outstanding": group.outstanding,
                    "members": len(group.members),
                }
                for group in survey.work.groups
            ]
        topics.sort(key=lambda topic: (topic["written_per_s"] or 0, topic["kept"]), reverse=True)
        groups.sort(key=lambda group: group["outstanding"], reverse=True)
        return Report(
            cluster=survey.cluster,
            attention=findings[:PAGE_SIZE],
            findings=len(findings),
            now=now,
            history=[it for it in history.points if it.clock_s >= now.clock_s - self.history_s],
            topics=topics[:_TOP],
            groups=groups[:_TOP],
        )
