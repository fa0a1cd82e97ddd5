"""Follows what the checker finds in this process and its children."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from . import _library

# The checker appends each finding to the file that this variable names, as a line of a report.
VARIABLE = "SOFTVERBS_INTERNAL_TEST_COLLECTOR"
FLUSH = "softverbs_flush_findings"

Finding = dict[str, Any]


class Collector:
    """Reads the file that `VARIABLE` names."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "findings.jsonl"
        self.path.touch()
        # The count that each line had when it was last read.
        self._counts: dict[int, int] = {}

    def take(self) -> list[Finding]:
        """The findings since the last call. A repeated mistake only raises its line's count."""
        _library.call(FLUSH)
        findings = []
        for number, line in enumerate(self.path.read_bytes().splitlines()):
            try:
                finding = json.loads(line)
            except ValueError:
                # A process is writing this line now, or was killed while it did.
                continue
            repeats = finding["count"] - self._counts.get(number, 0)
            if repeats > 0:
                self._counts[number] = finding["count"]
                findings.append({**finding, "count": repeats})
        return findings

    def render(self, findings: list[Finding]) -> str:
        """The findings as `softverbs report` prints them."""
        report = self.path.with_name("shown.jsonl")
        report.write_text("".join(json.dumps(finding) + "\n" for finding in findings))
        # The environment in which the wheel is installed need not be activated.
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        command = [shutil.which("softverbs", path=path) or "softverbs", "report", str(report)]
        # The findings have passed the checker's options already, so none is inherited.
        shown = subprocess.run(command, env={}, capture_output=True, encoding="utf-8", check=False)
        return shown.stdout + shown.stderr
