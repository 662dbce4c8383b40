from dataclasses import replace

import pytest

from blindprobe import audit
from blindprobe.attacks.registry import ATTACKS, make_attack
from blindprobe.testing import check_attack
from blindprobe.testing.scenarios import list_supported_scenarios
from blindprobe.testing.toy import ToySurrogate, ToyVictim, picture
from blindprobe.victims.geometry import Geometry

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("attack_name", ATTACKS)
def test_attack_satisfies_the_contract(attack_name):
    check_attack(attack_name)


class SubsamplingVictim(ToyVictim):
    """Reads only every 25th row and column, to reduce the run time on large images."""

    def query_images(self, images):
        return super().query_images(images[:, ::25, ::25])


@pytest.mark.parametrize("shape", [(128, 188, 1), (299, 299, 3), (375, 500, 3)], ids=str)
@pytest.mark.parametrize("attack_name", ATTACKS)
def test_attack_accepts_large_and_non_square_images(tmp_path, attack_name, shape):
    attack = make_attack(attack_name)
    scenario = replace(list_supported_scenarios(attack, has_surrogates=attack.needs.surrogates)[0], shape=shape)
    victim = SubsamplingVictim(max_images=12, batch_size=2, geometry=Geometry(shape[:2], channels=shape[2]))
    images = [picture(label, 50, shape) for label in (0, 1)]
    results = audit(victim, images, tmp_path, attack=attack_name, surrogates=[ToySurrogate(0)], **scenario.options)
    # With one linear surrogate, BASES reaches a fixed point before the run is aborted.
    expected_outcome = ("", ["gave_up"] * 2) if attack_name == "bases" else ("killed", [])
    assert (results.record.stopped, [row.status for row in results.rows]) == expected_outcome
