"""`blindprobe.sweep`, the Python equivalent of the `sweep` command."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Unpack

from blindprobe.auditing.api import log_preamble, parse_audit_keywords
from blindprobe.auditing.progress import RunProgress
from blindprobe.options.audit import AuditOptions
from blindprobe.options.keywords import AuditKeywords
from blindprobe.options.python import accept_options
from blindprobe.sweeping.results import SweepResults
from blindprobe.sweeping.run import run_sweep


@accept_options(AuditOptions)
def sweep(
    classifier: Any,
    images: Any,
    /,
    out: str | os.PathLike[str] | None = None,
    *,
    vary: Mapping[str, object] | Iterable[str] | str = (),
    transform: Callable[..., Any] | None = None,
    **options: Unpack[AuditKeywords],
) -> SweepResults:
    """Audit `classifier` on the same `images` under several defenses and threat models, and compare the results.

    `vary` selects the configurations, either as `{"defence": ["label", "jpeg:75"], "eps": [4 / 255, 8 / 255]}` or as
    values of `--vary`. The default is no defense and five common ones. The other parameters are those of `audit`,
    except for the gates.

    Raises `UsageError` for invalid input. After a cap or an interrupt, returns the partial results, with the reason
    in `stopped`.
    """
    parsed_options, objects_by_name = parse_audit_keywords(dict(options))
    output_directory = None if out is None else Path(out)
    return run_sweep(
        classifier,
        images,
        output_directory,
        _to_vary_arguments(vary),
        parsed_options,
        transform=transform,
        objects_by_name=objects_by_name,
        display=_log_configuration,
    )


def _log_configuration(heading: str, progress: RunProgress) -> AbstractContextManager[None]:
    return log_preamble(progress, heading)


def _to_vary_arguments(vary: Mapping[str, object] | Iterable[str] | str | None) -> list[str]:
    """Return `vary` as command-line values of the form AXIS=VALUE,VALUE."""
    if not isinstance(vary, Mapping):
        return _to_strings(vary or ())
    return [f"{axis}={','.join(_to_strings(values))}" for axis, values in vary.items()]


def _to_strings(values: object) -> list[str]:
    items = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return [str(value) for value in items]
