"""A verdict with its evidence, for a terminal or a notebook."""

import textwrap
from dataclasses import dataclass
from html import escape

WIDTH = 88


@dataclass(repr=False)
class Report:
    subject: str
    verdict: str
    reason: str
    evidence: dict[str, str]
    advice: list[str]
    findings: dict[str, str]

    def _lists(self) -> dict[str, list[str]]:
        seen = [f"{name.capitalize()}. {detail}" for name, detail in self.findings.items()]
        return {
            title: items for title, items in (("Advice", self.advice), ("Also seen", seen)) if items
        }

    def __repr__(self) -> str:
        lines = [f"{self.subject}: {self.verdict}", textwrap.fill(self.reason, WIDTH), ""]
        width = max(map(len, self.evidence), default=0)
        lines += [f"  {name:<{width}}  {value}" for name, value in self.evidence.items()]
        for title, items in self._lists().items():
            lines += ["", title]
            lines += [
                textwrap.fill(item, WIDTH, initial_indent="  - ", subsequent_indent="    ")
                for item in items
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th style='text-align:left'>{escape(name)}</th><td>{escape(value)}</td></tr>"
            for name, value in self.evidence.items()
        )
        lists = "".join(
            f"<h5>{title}</h5><ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"
            for title, items in self._lists().items()
        )
        return (
            f"<div><h4>{escape(self.subject)}: {escape(self.verdict)}</h4>"
            f"<p>{escape(self.reason)}</p><table>{rows}</table>{lists}</div>"
        )
