"""`@frozen` is `@dataclass(frozen=True)` in half the time.

`dataclass` compiles six methods for each class, which would be most of the time that importing unstall takes.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

_Class = TypeVar("_Class")


def _frozen(cls: Any) -> Any:
    cls = dataclass(frozen=True, eq=False, repr=False)(cls)
    declared = fields(cls)
    compared = attrgetter("__class__", *(each.name for each in declared))
    hashed = attrgetter("__class__", *(each.name for each in declared if each.hash is not False))

    def equals(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

    def shown(self: Any) -> str:
        values = (f"{each.name}={getattr(self, each.name)!r}" for each in declared if each.repr)
        return f"{type(self).__qualname__}({', '.join(values)})"

    cls.__eq__, cls.__hash__ = equals, lambda self: hash(hashed(self))
    cls.__repr__ = vars(cls).get("__repr__", shown)
    return cls


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def frozen(cls: type[_Class]) -> type[_Class]: ...
else:
    frozen = _frozen
