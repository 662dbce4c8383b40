"""The text that is printed before the attacks start: the threat model, and notices about how inputs were parsed."""

from blindprobe.formatting import to_printable
from blindprobe.store.record import RunRecord


def format_preamble(record: RunRecord) -> str:
    entries = {
        "model": record.victim,
        "responses": record.response_description,
        **record.threat.describe(),
        "surrogates": ", ".join(
            ["the model's own weights (white-box)"] if record.white_box_attacks else record.surrogates
        )
        or "none",
        "attacks": ", ".join(record.attacks),
        "images": f"{record.image_count:,} from {record.images}",
    }
    lines = ["Threat model", *(f"  {name:12} {value}" for name, value in entries.items()), *record.notices]
    return "\n".join(map(to_printable, lines))
