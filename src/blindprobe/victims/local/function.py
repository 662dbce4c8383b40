"""A user-supplied function as a victim."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from blindprobe.arrays import Array
from blindprobe.errors import BlindprobeError, VictimError
from blindprobe.responses.response import Response
from blindprobe.victims.base import Victim
from blindprobe.victims.batch_output import parse_batch_output
from blindprobe.victims.error_redaction import redact_credentials
from blindprobe.victims.geometry import append_size_hint


@dataclass(kw_only=True, eq=False)
class FunctionVictim(Victim):
    function: Callable[[Array], object]
    batch_size: int = 16

    def query_images(self, images: Array) -> Sequence[Response | VictimError]:
        try:
            # The function may modify its input in place.
            return parse_batch_output(self.function(images.copy()), len(images))
        except BlindprobeError:
            raise
        except (Exception, SystemExit) as error:
            message = f"the model raised {type(error).__name__}: {redact_credentials(str(error))}"
            raise VictimError(append_size_hint(message, self.info.geometry, images)) from None
