"""DDP, FSDP, torch.compile and Lightning put their own words into every name. A caller need not know them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

_ANYWHERE = re.compile(
    r"(?<![^.])(module|_(orig_mod|forward_module|original_module|(fsdp|dmp|checkpoint)_wrapped_module))\."
)
_LEADING = re.compile(r"(state_dict\.(net|network)\.|(state_dict|model_state_dict|model_state|model)\.)*")


def unwrapped(name: str) -> str:
    """`state_dict.model._orig_mod.user.weight` gives `user.weight`."""
    return _LEADING.sub("", _ANYWHERE.sub("", name), count=1)


class Names(Mapping[str, str]):
    """What each name stands for. One that is not listed is taken with other wrappers, if that leaves one meaning."""

    def __init__(self, listed: Mapping[str, str]) -> None:
        self._listed = listed
        self._unwrapped: dict[str, set[str]] | None = None

    def __getitem__(self, name: str) -> str:
        if name in self._listed or not isinstance(name, str):
            return self._listed[name]
        if len(meant := self.meanings(name)) != 1:
            raise KeyError(name)
        return next(iter(meant))

    def meanings(self, name: str) -> set[str]:
        """All that it could stand for with other wrappers."""
        if self._unwrapped is None:
            meanings: dict[str, set[str]] = {}
            for listed, meaning in self._listed.items():
                meanings.setdefault(unwrapped(listed), set()).add(meaning)
            self._unwrapped = meanings
        return self._unwrapped.get(unwrapped(name), set())

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)
