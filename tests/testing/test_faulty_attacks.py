"""`check_attack` must detect each type of contract violation."""

import pytest
from support.models import Noise

from blindprobe.testing import ContractError, check_attack

pytestmark = pytest.mark.slow

ATTACK_TEMPLATE = """
import numpy as np
from blindprobe import Needs
from blindprobe.attacks.published.square import Square

class Faulty(Square):
    needs = Needs(norms=("linf",), goals=("untargeted",))
    state = dict()

    def search(self, problem, rng):
        {}
        return (yield from super().search(problem, rng))
"""
# Attack code that leaks state: it advances `rng` if the previous search of the image stopped below its budget.
STATE_LEAK_AFTER_ABORT = """
        key = problem.pixels.tobytes(), problem.threat
        before, self.state[key] = self.state.get(key), problem.log
        if before and problem.clean.margin > 20 and before.spent < problem.threat.budget:
            rng.random()
"""


def write_attack_file(tmp_path, injected_source):
    (tmp_path / "faulty.py").write_text(ATTACK_TEMPLATE.format(injected_source))
    return f"py:{tmp_path / 'faulty.py'}:Faulty"


def test_unmodified_attack_passes(tmp_path):
    assert check_attack(write_attack_file(tmp_path, "")) is None


@pytest.mark.parametrize(
    ("injected_source", "expected_message"),
    [
        ("rng = np.random.default_rng()", "another batch size"),
        ("rng = self.state.setdefault('rng', rng)", "another batch size"),
        (STATE_LEAK_AFTER_ABORT, "a killed run resumes"),
        ("assert problem.shape[0] == problem.shape[1]", r"AssertionError.*\(13, 37, 3\)"),
        ("problem.image[..., 2]", r"IndexError.*\(20, 12, 1\)"),
        ("problem.clean.visible.log_scores[5]", "IndexError.*--access top-3"),
        ("assert problem.is_quantized", "--pixels float"),
        ("yield problem.image", "must yield an array"),
        ("yield problem.image[None] * np.nan", "finite floats"),
        ("problem.pixels[0] = 0", "read-only"),
        ("problem = problem.with_eps(3 * problem.eps)", "no better than random noise"),
        ("return 'too hard'", "no better than random noise"),
    ],
)
def test_violation_raises_contract_error(tmp_path, injected_source, expected_message):
    with pytest.raises(ContractError, match=expected_message):
        check_attack(write_attack_file(tmp_path, injected_source))


def test_random_noise_attack_fails():
    with pytest.raises(ContractError, match="no better than random noise"):
        check_attack(Noise(step=10))


def test_attack_that_refuses_every_threat_model_fails(tmp_path):
    with pytest.raises(ContractError, match="refuses every threat model"):
        check_attack(write_attack_file(tmp_path, "yield\n    def refusal(self, threat):\n        return 'no'"))
