"""The MITRE ATLAS 2026.12 and NIST AI 100-2e2025 identifiers of the techniques that a run tested."""

from dataclasses import dataclass

from blindprobe.results.metrics import Metrics
from blindprobe.store.record import RunRecord

ATLAS, NIST = "MITRE ATLAS 2026.12", "NIST AI 100-2e2025"


@dataclass(frozen=True)
class Technique:
    source: str
    code: str
    name: str


_EVASION_TECHNIQUES = (
    Technique(ATLAS, "AML.T0015", "Evade AI Model"),
    Technique(NIST, "NISTAML.022", "Evasion Attacks"),
)
_BLACK_BOX_TECHNIQUES = (
    Technique(ATLAS, "AML.T0040", "AI Model Inference API Access"),
    Technique(ATLAS, "AML.T0043.001", "Craft Adversarial Data: Query-Based Optimization"),
)
_TRANSFER_TECHNIQUES = (
    Technique(ATLAS, "AML.T0005.002", "Replicate AI Model Behavior: Adapt Existing Model to Replicate Behavior"),
    Technique(ATLAS, "AML.T0043.002", "Craft Adversarial Data: Transfer-Based Crafting"),
    Technique(NIST, "Section 2.2.3", "Transferability of Attacks"),
)
_WHITE_BOX_TECHNIQUES = (
    Technique(ATLAS, "AML.T0044", "Full AI Model Access"),
    Technique(ATLAS, "AML.T0043.000", "Craft Adversarial Data: Gradient-Based Optimization"),
    Technique(NIST, "Section 2.2.1", "White-Box Evasion Attacks"),
)


def list_tested_techniques(record: RunRecord, metrics: Metrics) -> list[Technique]:
    """Return the techniques of the attacks that sent at least one query, sorted by taxonomy."""
    attacks = {row.attack for row in metrics.rows if row.queries}
    if not attacks:
        return []
    techniques = list(_EVASION_TECHNIQUES)
    if attacks.difference(record.white_box_attacks):
        access_kind = "score-based" if record.threat.access.has_scores else "decision-based"
        techniques += [
            *_BLACK_BOX_TECHNIQUES,
            Technique(NIST, "NISTAML.025", f"Black-Box Evasion Attacks, {access_kind}"),
        ]
    if record.surrogates:
        techniques += _TRANSFER_TECHNIQUES
    if attacks.intersection(record.white_box_attacks) or metrics.held_count > metrics.white_box_missing_count:
        techniques += _WHITE_BOX_TECHNIQUES
    return sorted(techniques, key=lambda technique: technique.source)
