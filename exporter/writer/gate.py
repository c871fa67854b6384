"""The one place that acts on findings, whether an export, a writer, a job, a stream or a copy made them."""

from __future__ import annotations

from collections.abc import Iterable

from kvexport.errors import RefusedError
from kvexport.findings import Finding
from kvexport.writer.report import Report

_MOST_SHOWN = 20


def refuse(findings: Iterable[Finding]) -> None:
    """All refusals come in one error, so that one more try can settle them."""
    if refusals := list(dict.fromkeys(finding.text for finding in findings if finding.kind == "refusal")):
        more = [f"`kvexport inspect` shows the other {len(refusals) - _MOST_SHOWN}"] * (len(refusals) > _MOST_SHOWN)
        raise RefusedError(*refusals[:_MOST_SHOWN], *more)


def act(findings: Iterable[Finding], report: Report) -> None:
    """A version whose report has a hold when it is published is stored, but gets no label."""
    findings = list(findings)
    refuse(findings)
    for finding in findings:
        if finding.kind == "note":
            report.warn(finding.text)
        elif finding.text not in report.held_back:
            report.held_back.append(finding.text)
