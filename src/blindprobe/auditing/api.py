"""`blindprobe.audit` and `blindprobe.replay`, the Python equivalents of the commands of those names."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Unpack

from blindprobe.attacks.protocol import Attack
from blindprobe.auditing.progress import RunProgress
from blindprobe.auditing.replay import run_replay
from blindprobe.auditing.run import run_audit
from blindprobe.options.audit import AuditOptions
from blindprobe.options.keywords import AuditKeywords, ReplayKeywords
from blindprobe.options.python import accept_options
from blindprobe.options.replay import ReplayOptions
from blindprobe.report.api import Results, to_results
from blindprobe.report.preamble import format_preamble
from blindprobe.report.replay_results import ReplayResults


@accept_options(AuditOptions)
def audit(
    classifier: Any,
    images: Any,
    /,
    out: str | os.PathLike[str] | None = None,
    *,
    transform: Callable[..., Any] | None = None,
    **options: Unpack[AuditKeywords],
) -> Results:
    """Audit `classifier` on `images`, and return the results.

    `classifier` is a TARGET string as on the command line, a callable or a torch module. `images` is a path, arrays,
    PIL images or a dataset. The options are those of the command, with underscores: `eps="8/255"`, `attack=["square",
    MyAttack()]`. `out` is the run directory, in which the same call resumes; the default is a new temporary directory.
    `transform` converts a PIL image to a torch module's input.

    Invalid input raises `UsageError`. After a cap or an interrupt, the partial results are returned, with the reason in
    `record.stopped`.
    """
    audit_options, objects_by_name = parse_audit_keywords(dict(options))
    run_directory = None if out is None else Path(out)
    return run_audit(
        classifier,
        images,
        run_directory,
        audit_options,
        transform=transform,
        objects_by_name=objects_by_name,
        display=log_preamble,
    )


@accept_options(ReplayOptions)
def replay(
    run: Results | str | os.PathLike[str],
    target: Any,
    *,
    transform: Callable[..., Any] | None = None,
    **options: Unpack[ReplayKeywords],
) -> ReplayResults:
    """Send the saved adversarial examples of `run` to the model `target`, and evaluate them by the run's goal.

    `target` and `transform` accept the same values as `classifier` and `transform` of `audit`. The run directory is not
    modified.
    """
    return run_replay(to_results(run), target, ReplayOptions.from_python(options), transform=transform)


def log_preamble(progress: RunProgress, *heading: str) -> AbstractContextManager[None]:
    """Log the run's assumptions to the `blindprobe` logger at WARNING, the level that Python shows by default."""
    logging.getLogger("blindprobe").warning("\n".join([*heading, format_preamble(progress.record)]))
    return nullcontext()


def parse_audit_keywords(keywords: dict[str, Any]) -> tuple[AuditOptions, dict[str, object]]:
    """Return the options, and the attack and surrogate objects by the names that replace them in the options."""
    objects_by_name: dict[str, object] = {}

    def register_object(value: object) -> str:
        if isinstance(value, str):
            return value
        name = repr(value) if isinstance(value, Attack) else f"object {len(objects_by_name)}"
        objects_by_name[name] = value
        return name

    for key in ("attack", "surrogates"):
        items = keywords.get(key)
        if items is not None:
            keywords[key] = [register_object(item) for item in (items if isinstance(items, list | tuple) else [items])]
    if keywords.get("surrogates") == []:
        keywords["surrogates"] = "none"
    return AuditOptions.from_python(keywords), objects_by_name
