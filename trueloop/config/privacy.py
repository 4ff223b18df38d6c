"""What a run writes down of each setting, and what stands in when a saved run needs one that it did not write."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_origin

from trueloop.base import secrets
from trueloop.config import flags
from trueloop.messages import flag, log, warn
from trueloop.settings import SECRET


class WithheldSetting:
    """Any use of it asks for the value. So a command that does not need it runs, and none runs on another value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _ask(self, *_: Any) -> NoReturn:
        raise ValueError(f"{flag(self._name)} may hold a secret, so the run did not keep it; give it again")

    __eq__ = __hash__ = __str__ = __len__ = __iter__ = __getitem__ = __add__ = __radd__ = __fspath__ = _ask

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as `copy` and `pickle` look for
            raise AttributeError(name)
        self._ask()


@dataclass
class Privacy:
    kinds: dict[str, Any]  # the type of each setting

    def is_declared(self, name: str) -> bool:
        return SECRET in flags.annotations(self.kinds.get(name))

    def is_secret(self, name: str, value: Any) -> bool:
        return self.is_declared(name) or (secrets.is_credential(name, value) and not self.is_choice(name))

    def is_choice(self, name: str) -> bool:
        return all(get_origin(member) is Literal for member in flags.members(self.kinds.get(name)))

    def written(self, settings: dict[str, Any]) -> dict[str, Any]:
        declared = {name: secrets.MASK for name, value in settings.items() if value and self.is_declared(name)}
        free_text = {name: value for name, value in settings.items() if not (self.is_choice(name) or name in declared)}
        return settings | secrets.masked_settings(free_text) | declared

    def identifying(self, shaping: dict[str, Any]) -> dict[str, Any]:
        return self.written({name: value for name, value in shaping.items() if not self.is_secret(name, value)})

    def note(self, settings: dict[str, Any], given: dict[str, Any]) -> None:
        """From here on, they are masked in any text."""
        secrets.known.update(secrets.found_in(settings, self.is_secret))
        for name, value in self.written(settings).items():
            if secrets.is_hidden(name, value) and value != settings[name]:
                secrets.doubted.update(secrets.texts_in(settings[name]))
            if given.get(name) and self.is_secret(name, value) and not self.is_declared(name):
                log.info(f"{flag(name)} is taken for a `Secret`, which tells no runs apart; if it is none, rename it")

    def recalled(self, saved: dict[str, Any], defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """For the saved settings that are masked. A default stands in only if it is known to be the same."""
        found = {}
        for name in (name for name, value in saved.items() if secrets.is_hidden(name, value)):
            value = given.get(name, defaults.get(name))
            if self.is_secret(name, value) or secrets.agree(name, saved[name], value):
                found[name] = value
            elif name not in given:
                found[name] = WithheldSetting(name)
            elif saved[name] != secrets.MASK:
                warn(f"the run was trained with another {flag(name)}")
        return found
