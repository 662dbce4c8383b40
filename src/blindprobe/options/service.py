"""Options that describe a service."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from blindprobe.errors import UsageError
from blindprobe.options.base import FRACTION_RANGE, POSITIVE_RANGE, Options

CURL_VICTIM = "curl"  # the value of TARGET that selects the URL in --from-curl
OAUTH_OPTIONS = ("token_url", "client_id", "client_secret", "token_field")
# The shell splits an unquoted header at its first space, so the secret would be parsed as TARGET or as a file name.
_HEADER_PATTERN = re.compile(
    r"\s*[\w!#%&'*+.^`|~-]+\s*:(?!(Bearer|Basic|Token|Key)?$).*", re.ASCII | re.DOTALL | re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(Options, heading="Services"):
    """Options that may contain a secret are excluded from `repr`."""

    from_curl: str | None = field(default=None, repr=False)
    """The service's example curl command, or a file with it. It is parsed, never executed. TARGET may be omitted."""
    remote: bool = False
    """TARGET is a function that calls a paid service. Enables concurrency, retries, the journal and cost consent."""
    concurrency: Annotated[int | None, POSITIVE_RANGE] = None
    """The maximum number of concurrent requests. Default: enough for 16 images."""
    rate: Annotated[float | None, POSITIVE_RANGE] = None
    """The maximum number of requests per second. Default: unlimited until the service throttles."""
    timeout: Annotated[float | None, POSITIVE_RANGE] = None
    """The timeout of one request in seconds, up to the last byte of its response. Default: 30."""
    header: tuple[str, ...] = field(default=(), repr=False)
    """A header, as 'Name: value'. ${NAME} is read from the environment. Repeatable."""
    form: tuple[str, ...] = field(default=(), repr=False)
    """A multipart field, as curl's -F: NAME=@image for the image, NAME=VALUE for others. Repeatable."""
    body: str | None = field(default=None, repr=False)
    """The JSON or URL-encoded request body, with the placeholder <base64> for the image."""
    method: Literal["POST", "PUT", "PATCH"] | None = None
    """The HTTP method. Default: POST."""
    setting_variable: tuple[str, ...] = field(default=(), repr=False)
    """An environment variable with a setting, not a credential: it must not change on resume. Repeatable."""
    token_url: str | None = field(default=None, repr=False)
    """The OAuth endpoint that exchanges client credentials for a token. The token is renewed when it expires."""
    client_id: str | None = field(default=None, repr=False)
    """The OAuth client's id."""
    client_secret: str | None = field(default=None, repr=False)
    """The OAuth client's secret, preferably as '${NAME}'."""
    token_field: tuple[str, ...] = field(default=(), repr=False)
    """A field of the request for a token, such as scope=classify or audience=URL. Repeatable."""
    poll_url: str | None = field(default=None, repr=False)
    """The URL of a job's result, such as /jobs/{id}, with a JMESPath in braces. Default: the link in the response."""
    poll_until: str | None = None
    """A JMESPath that is true for a finished job, such as "state == 'DONE'". Default: common status values."""
    api_name: str | None = None
    """The endpoint of a Gradio app, if several endpoints classify images."""
    labels_path: str | None = None
    """A JMESPath to the labels in a response, such as predictions[].name."""
    scores_path: str | None = None
    """A JMESPath to the scores in a response, such as predictions[].confidence."""
    full_score: Annotated[float | None, POSITIVE_RANGE] = None
    """The score that corresponds to a probability of 1: 100 for a service that returns percentages."""
    max_labels: Annotated[int | None, POSITIVE_RANGE] = None
    """The number of labels to request from Cloud Vision, Rekognition or a Hugging Face endpoint."""
    min_confidence: Annotated[float | None, FRACTION_RANGE] = None
    """The minimum confidence to request from Rekognition, from 0 to 1."""
    model: str | None = None
    """The name of a chat or moderation model on its server."""
    model_arn: str | None = None
    """The ARN of a Rekognition Custom Labels model version."""
    region: str | None = None
    """The AWS region. Default: the region in the model's ARN, or in your AWS configuration."""
    input_name: str | None = None
    """The name of the image input tensor, if a model server does not declare exactly one."""
    output_name: str | None = None
    """The name of the score output tensor, if a model server returns several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(_HEADER_PATTERN.fullmatch, self.header)):
            raise UsageError("--header must be 'Name: value' in quotes, such as 'Authorization: Bearer ${TOKEN}'")

    @property
    def uses_oauth(self) -> bool:
        return any(getattr(self, name) for name in OAUTH_OPTIONS)
