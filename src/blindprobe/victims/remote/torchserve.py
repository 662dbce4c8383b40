"""Adapter for TorchServe. The model's handler defines the response format, so it is parsed as a generic endpoint."""

from blindprobe.errors import UsageError
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import HttpResponse
from blindprobe.victims.remote.endpoint import Endpoint
from blindprobe.victims.remote.service import ServiceLimits


class TorchServe(Endpoint):
    adapter_name = "torchserve"
    limits = ServiceLimits(max_file_bytes=6_553_500)

    def configure_adapter(self) -> None:
        if "/predictions/" not in self.address.path:
            raise UsageError("TARGET must name a model, as in torchserve:http://HOST:8080/predictions/MODEL")
        super().configure_adapter()

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        if http_response.status == 400 and "InvalidKeyException" in http_response.text:
            return failures.build_credentials_error(http_response)
        # TorchServe sends ServiceUnavailableException if its request queue is full or no worker is running.
        if http_response.status == 503 and "ServiceUnavailableException" in http_response.text:
            return failures.build_throttling_error(http_response)
        # A handler crash also has status 503. It fails the server's entire batch, so another image may be the cause.
        return failures.build_status_error(http_response)
