"""Measures saved programs for a tuner on another machine."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from tilewright.bench.racing import Built, Race
from tilewright.bench.timing import in_turns
from tilewright.bench.tracks import track_for
from tilewright.runtime import saved, system
from tilewright.target import Target


class Measurer:
    """`setting` is a target's fields, the threads, and the bytes of the model's other weights."""

    def __init__(self, setting: list[Any]) -> None:
        self.setting, (fields, self._threads, other_bytes) = setting, setting
        self._track = track_for(Target.from_fields(fields), self._threads, other_bytes)
        self._race = functools.lru_cache(maxsize=4)(self._new_race)
        self._rival = functools.lru_cache(maxsize=4)(self._ready)

    def run(self, method: str, files: Sequence[Path], args: Sequence[Any]) -> Any:
        """Whoever else measures on this machine waits."""
        with system.machine_to_itself():
            function: Any = self._measure if method == "race" else self._in_turns
            return function(*files, *args)

    def _new_race(self, default: Path, sizes: tuple[tuple[str, int], ...]) -> Race:
        return Race(self._track, saved.read_into_memory(default), dict(sizes))

    def _ready(self, race: Race, path: Path) -> Built:
        return race.ready(saved.read_into_memory(path))

    def _measure(
        self, default: Path, rival: Path, candidate: Path, sizes: Mapping[str, int]
    ) -> Any:
        race = self._race(default, tuple(sizes.items()))
        other = race.default if rival == default else self._rival(race, rival)
        return astuple(race.measure(self._ready(race, candidate), other))

    def _in_turns(self, first: Path, second: Path, by_steps: bool, seconds: float) -> Any:
        programs = saved.read_into_memory(first), saved.read_into_memory(second)
        return in_turns(*programs, self._threads, by_steps, seconds)
