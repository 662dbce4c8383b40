"""`blindprobe attacks`."""

import dataclasses
import inspect
import json as jsonlib
from typing import Any


def run_attacks_command(name: str | None = None, /, *, json: bool = False) -> int:
    """List the attacks: their requirements, parameters and papers.

    Parameters
    ----------
    name
        Describe this attack in full. It may be py:FILE:NAME.
    json
        Print JSON.
    """
    from blindprobe.attacks.registry import ATTACKS

    entries = [_describe_attack(spec) for spec in ([name] if name else ATTACKS)]
    print(
        jsonlib.dumps(entries, indent=2)
        if json
        else "\n\n".join(_format_entry(entry, is_detailed=bool(name)) for entry in entries)
    )
    return 0


def _describe_attack(spec: str) -> dict[str, Any]:
    from blindprobe.attacks.registry import make_attack

    attack = make_attack(spec)
    return {
        "name": spec,
        "description": inspect.cleandoc(type(attack).__doc__ or ""),
        "needs": dataclasses.asdict(attack.needs),
        "parameters": dataclasses.asdict(attack),
        "paper": attack.paper,
    }


def _format_entry(entry: dict[str, Any], *, is_detailed: bool) -> str:
    needs = entry["needs"]
    access = "a local torch model" if needs["gradients"] else "scores" if needs["scores"] else "only labels"
    access += " and surrogates" * needs["surrogates"]
    targeted_requirement = "an initial image" if needs["start"] else "all scores"
    parameters = [key if value is None else f"{key}={value}" for key, value in entry["parameters"].items()]
    properties = {
        "needs": access + (f"; when targeted, {targeted_requirement}" if "targeted" in needs["goals"] else ""),
        "goals": ", ".join(needs["goals"]),
        "norms": ", ".join(needs["norms"]),
        "parameters": ", ".join(parameters),
        "paper": entry["paper"],
    }
    summary, _, details = entry["description"].partition("\n\n")
    lines = [f"{entry['name']}: {summary}", *(f"  {key:11} {value}" for key, value in properties.items() if value)]
    return "\n".join(lines + (["", details] if is_detailed and details else []))
