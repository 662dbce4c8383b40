"""`blindprobe check`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blindprobe.options.victim import VictimOptions

_DEFAULT_OPTIONS = VictimOptions()


def run_check_command(
    target: str,
    image: Path,
    /,
    *,
    pixels: str = "8bit",
    bit_depth: int | None = None,
    yes: bool = False,
    options: Annotated[VictimOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
) -> int:
    """Send five to ten queries, and show how the responses are parsed and which attacks are applicable.

    Parameters
    ----------
    target
        A model or a service, as for audit.
    image
        One image file.
    pixels
        The pixel format of the queries: 8bit or jpeg:Q.
    bit_depth
        The number of significant bits in a 16-bit image, such as 12.
    yes
        Agree to send the queries to a service that may charge for them.
    """
    from blindprobe.auditing.check import MAX_QUERY_COUNT, check_victim
    from blindprobe.auditing.consent import require_consent
    from blindprobe.data.loading import load_samples
    from blindprobe.errors import ImageError, UsageError
    from blindprobe.options.data import NO_LABELS, DataOptions
    from blindprobe.options.spending import SpendingOptions
    from blindprobe.threat.pixel_format import PixelFormat
    from blindprobe.victims.factory import open_victim

    if not (pixel_format := PixelFormat.from_text(pixels)).is_quantized:
        raise UsageError(f"--pixels must be 8bit or jpeg:Q for check, got {pixels!r}")
    source = load_samples(image, options=DataOptions(label_column=NO_LABELS, bit_depth=bit_depth))[0].source
    with closing(open_victim(target, options, pixel_format)) as victim:
        require_consent(victim, MAX_QUERY_COUNT, SpendingOptions(yes=yes))
        try:
            print(check_victim(victim, source, pixel_format, options))
        except ImageError as error:
            raise UsageError(f"{source.name}: {error}") from error
    return 0
