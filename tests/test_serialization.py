from dataclasses import dataclass, field

import pytest

from blindprobe.serialization import from_dict, pin_key, to_dict


@dataclass
class Settings:
    seed: int
    is_stochastic: bool = field(default=False, metadata=pin_key("random"))


def test_to_dict_uses_pinned_keys_in_field_order():
    assert list(to_dict(Settings(3, is_stochastic=True)).items()) == [("seed", 3), ("random", True)]


def test_from_dict_maps_pinned_keys_and_applies_defaults():
    assert from_dict(Settings, {"seed": 3, "random": True}) == Settings(3, is_stochastic=True)
    assert from_dict(Settings, {"seed": 3}) == Settings(3)


def test_from_dict_rejects_unknown_key():
    with pytest.raises(KeyError, match="is_stochastic"):
        from_dict(Settings, {"seed": 3, "is_stochastic": True})
