"""The record of a schedule: its steps, with loops and blocks by name."""

import json
from dataclasses import dataclass
from typing import Any

from tilewright.schedule.tree import ScheduleError, need

VERSION = 1


@dataclass(frozen=True)
class Trace:
    """Each step is a primitive's name and its arguments.

    An argument `{"sample": [n, k]}` is value `k` of the sampling instruction at step `n`, whose own
    last argument is its decision.
    """

    steps: tuple[tuple[Any, ...], ...] = ()

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, "steps": [list(step) for step in self.steps]}

    def to_json(self) -> str:
        return json.dumps(self.as_json())

    @staticmethod
    def from_json(text: str | dict[str, Any]) -> "Trace":
        try:
            document = json.loads(text) if isinstance(text, str) else text
            version, steps = (
                document["version"],
                tuple((name, *args) for name, *args in document["steps"]),
            )
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ScheduleError(f"this is not a trace ({error})") from None
        need(version == VERSION, f"trace version {version} needs a newer Tilewright")
        return Trace(steps)

    def without_decisions(self) -> "Trace":
        """Replaying this draws every sampled decision afresh."""
        return Trace(
            tuple((*s[:-1], None) if s[0].startswith("sample_") else s for s in self.steps)
        )

    def apply_to_schedule(self, sch: Any, remove_postproc: bool = False) -> None:
        sch.replay(self)

    @staticmethod
    def apply_json_to_schedule(json_obj: Any, sch: Any) -> None:
        sch.replay(Trace.from_json(json_obj))

    def __str__(self) -> str:
        return "\n".join(f"{name}({', '.join(map(repr, args))})" for name, *args in self.steps)

    def show(self) -> None:
        print(self)
