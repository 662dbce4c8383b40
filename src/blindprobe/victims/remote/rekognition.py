"""Adapters for AWS Rekognition labels and custom labels. botocore only loads credentials and signs requests."""

import functools
import json
import re
from dataclasses import replace
from typing import Any, ClassVar

from blindprobe.arrays import Array
from blindprobe.errors import RunAborted, UsageError
from blindprobe.extras import require_modules
from blindprobe.responses.response import Response
from blindprobe.victims.remote import failures
from blindprobe.victims.remote.client import HttpRequest, HttpResponse
from blindprobe.victims.remote.service import Service, ServiceLimits, expect_format, parse_scored_items

# Errors are classified by type name, because throttling shares statuses 400 and 500 with many other errors.
_THROTTLING_ERROR = re.compile("Throttling|ProvisionedThroughputExceeded|LimitExceeded")
_CREDENTIALS_ERROR = re.compile(
    "AccessDenied|UnrecognizedClient|Signature|ExpiredToken|InvalidClientTokenId|MissingAuth"
)
_MODEL_UNAVAILABLE_ERROR = re.compile("ResourceNotFound|ResourceNotReady")


class Rekognition(Service):
    adapter_name = "rekognition"
    adapter_options: ClassVar[tuple[str, ...]] = ("region", "max_labels", "min_confidence")
    limits = ServiceLimits(80, 10_000, 5 * 2**20)
    operation, labels_key, max_labels_key = "DetectLabels", "Labels", "MaxLabels"
    default_min_confidence = 0.55

    def get_default_url(self) -> str:
        return f"https://rekognition.{self.region}.amazonaws.com"

    def configure_adapter(self) -> None:
        min_confidence = (
            self.default_min_confidence if self.options.min_confidence is None else self.options.min_confidence
        )
        self.info = replace(
            self.info, is_multi_label=True, score_scale="probabilities", min_score=min_confidence or None
        )
        self.parameters: dict[str, object] = {"MinConfidence": round(min_confidence * 100, 6)}
        if self.options.max_labels:
            self.parameters[self.max_labels_key] = self.options.max_labels

    def connect_to_server(self) -> None:
        self._create_signer()
        self.client.require_secure_transport()

    def build_request(self, images: Array) -> HttpRequest:
        from botocore.awsrequest import AWSRequest

        body = json.dumps({"Image": {"Bytes": self.encode_base64(images[0])}} | self.parameters).encode()
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": f"RekognitionService.{self.operation}"}
        url = self.address.build_url(self.address.path or "/")
        request = AWSRequest("POST", url, headers, body)
        self._create_signer().add_auth(request)
        return HttpRequest(url, body, dict(request.headers))

    def parse_responses(self, http_response: HttpResponse, image_count: int) -> list[Response]:
        with expect_format(f'"{self.labels_key}" with a Name and a Confidence', http_response):
            return [parse_scored_items(http_response.parse_json()[self.labels_key], "Name", "Confidence", 100)]

    def build_error(self, http_response: HttpResponse) -> failures.Failure:
        type_match = re.search(r'"__type"\s*:\s*"([^"]*)', http_response.text)
        error_type = type_match[1] if type_match else http_response.headers.get("x-amzn-ErrorType", "")
        if _THROTTLING_ERROR.search(error_type):
            return failures.build_throttling_error(http_response)
        if _CREDENTIALS_ERROR.search(error_type):
            return failures.build_credentials_error(http_response)
        if _MODEL_UNAVAILABLE_ERROR.search(error_type):
            return RunAborted(
                f"the Rekognition model does not exist or is not running ({failures.describe_response(http_response)})"
            )
        return failures.build_status_error(http_response)

    def get_default_region(self) -> str:
        return str(self._session.get_config_variable("region") or "")

    @functools.cached_property
    def region(self) -> str:
        region = self.options.region or self.get_default_region()
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
            raise UsageError(
                f"{self.adapter_name} requires a region such as us-east-1; pass --region or set AWS_DEFAULT_REGION"
            )
        return region

    @functools.cached_property
    def _session(self) -> Any:
        require_modules("aws", "botocore")
        import botocore.session

        session = botocore.session.get_session()
        if session.profile and session.profile not in session.available_profiles:
            raise UsageError(f"the AWS profile {session.profile} does not exist")
        return session

    def _create_signer(self) -> Any:
        """Return a SigV4 signer with the current credentials. Temporary credentials are refreshed during a run."""
        session = self._session
        from botocore.auth import SigV4Auth
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            session_credentials = session.get_credentials()
            if session_credentials is None:
                raise UsageError(f"{self.adapter_name} requires AWS credentials, in the environment or an AWS profile")
            credentials = session_credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise RunAborted(f"cannot load the AWS credentials: {self.secrets.format_excerpt(str(error))}") from None
        for secret in filter(None, (credentials.access_key, credentials.secret_key, credentials.token)):
            self.secrets.add_credential(secret)
        return SigV4Auth(credentials, "rekognition", self.region)


class RekognitionCustom(Rekognition):
    adapter_name = "rekognition-custom"
    adapter_options = (*Rekognition.adapter_options, "model_arn")
    limits = ServiceLimits(64, 4096, 4 * 2**20)
    operation, labels_key, max_labels_key = "DetectCustomLabels", "CustomLabels", "MaxResults"
    # MinConfidence 0 returns every score, and any client may set it. By default the service applies per-label
    # thresholds.
    default_min_confidence = 0.0

    def configure_adapter(self) -> None:
        super().configure_adapter()
        self.info = replace(self.info, is_multi_label=False)
        self.parameters["ProjectVersionArn"] = self._arn_match[0]

    def get_default_region(self) -> str:
        return self._arn_match[1]

    @property
    def _arn_match(self) -> re.Match[str]:
        if match := re.fullmatch(r"arn:[\w-]+:rekognition:([\w-]+):\d+:project/.+", self.options.model_arn or ""):
            return match
        raise UsageError(
            f"{self.adapter_name} requires --model-arn arn:aws:rekognition:REGION:ACCOUNT:project/NAME/version/..."
        )
