from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from unstall.core.frozen import frozen


@pytest.mark.parametrize("decorate", [frozen, dataclass(frozen=True)], ids=["ours", "Python's"])
def test_it_behaves_as_a_frozen_dataclass(decorate):
    @decorate
    class Base:
        name: str
        secret: dict = field(default_factory=dict, hash=False, repr=False)

    @decorate
    class Twin(Base):
        pass

    one = Base("a", {"key": 1})
    assert one == Base("a", {"key": 1}) and hash(one) == hash(Base("a"))
    assert one not in (Base("a"), replace(one, name="b"), Twin("a", {"key": 1}), "a")
    assert repr(Twin("a")) == f"{Twin.__qualname__}(name='a')"  # the weight cache's keys hold such text
    with pytest.raises(FrozenInstanceError):
        one.name = "b"
