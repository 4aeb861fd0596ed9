"""The base of everything that a model file may hold."""

from __future__ import annotations

from typing import Any, ClassVar, Self

STORABLE_TYPES: dict[str, type[Storable]] = {}


class Storable:
    """An object that is saved as its attributes, under its class name.

    Class and attribute names are part of the model format: see ``docs/model-files.md``.
    """

    #: Attributes that are rebuilt on demand and so stay out of the file.
    _derived: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("hdmv."):
            STORABLE_TYPES[cls.__name__] = cls

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._derived}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = cls.__new__(cls)
        vars(restored).update(state)
        return restored
