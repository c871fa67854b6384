"""Mirroring a store: each of its models on its own, so that one that fails holds up no other."""

from __future__ import annotations

import time
from collections.abc import Iterator

from kvexport.backends.errors import BadObjectError
from kvexport.errors import NotFoundError, OptionError, StoreError
from kvexport.mirror.model import Mirrored, ModelMirror
from kvexport.mirror.places import Directory, open_place
from kvexport.names import check_name

Outcome = Mirrored | StoreError | NotFoundError

_LONGEST_REST_SECONDS = 300.0


class Mirror:
    def __init__(self, source: str, target: str, model: str | None = None) -> None:
        self.source, self.target = open_place(source), open_place(target)
        self._only = model if model is None else check_name(model, "model")
        paths = [place.path for place in (self.source, self.target) if isinstance(place, Directory)]
        if not paths:
            raise OptionError("the source or the target must be a store on this machine; mirror through one")
        if len(paths) == 2 and (paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0])):
            raise OptionError("the source and the target are the same directory, or one lies in the other")
        self._models: dict[str, ModelMirror] = {}
        self._began, self._current_at = time.monotonic(), dict[str, float]()
        self._resting: dict[str, tuple[float, StoreError]] = {}

    def update(self, *, replace: bool = False) -> Iterator[Outcome]:
        """One pass. Gives what it did for each model that may have changed, and each failure."""
        try:
            self._find_models()
        except (StoreError, NotFoundError) as error:
            yield error
            return
        for name, model in sorted(self._models.items()):
            started = time.monotonic()
            if name in self._resting and started < self._resting[name][0]:
                yield self._resting[name][1]
                continue
            try:
                result = model.update(replace=replace)
                self._current_at[name] = started
                if result:
                    yield result
            except BadObjectError as error:  # Trying again means sending the damaged objects again.
                now = time.monotonic()
                self._resting[name] = now + min(5 * (now - started), _LONGEST_REST_SECONDS), error
                yield error
            except (StoreError, NotFoundError) as error:
                yield error

    def lags(self) -> dict[str, float]:
        """For each model, the seconds since the target was last known to have all that the source had."""
        now, names = time.monotonic(), [*self._models] or [self._only or ""]
        return {name: now - self._current_at.get(name, self._began) for name in names}

    def _find_models(self) -> None:
        """The target is not touched, or even made, until the source is seen to have a model."""
        if self._only in self._models:
            return
        homes = {
            name: home
            for name, home in self.source.homes().items()
            if self._only in (None, name) and name not in self._models and self.source.catalog(home) is not None
        }
        if self._models and not homes:
            return
        if not (kind := self.source.kind()) or not homes:
            what = f"model {self._only!r}" if self._only else "model"
            raise NotFoundError(f"there is no {what} in {self.source}. Check its address; nothing was changed", "model")
        self.target.claim(kind)
        self._models |= {name: ModelMirror(self.source, self.target, kind, name, home) for name, home in homes.items()}
