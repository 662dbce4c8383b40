"""Select and open the service adapter for a TARGET argument."""

import pkgutil
from collections.abc import Collection
from dataclasses import fields, replace

from blindprobe.errors import UsageError
from blindprobe.options.base import to_flag
from blindprobe.options.service import OAUTH_OPTIONS, ServiceOptions
from blindprobe.options.victim import VictimOptions
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.normalization import NORMALIZATION_OPTIONS
from blindprobe.victims.remote.curl import apply_curl_example
from blindprobe.victims.remote.service import Service

ADAPTERS = {
    "http": "endpoint:Endpoint",
    "https": "endpoint:Endpoint",
    "google-vision": "google_vision:GoogleVision",
    "rekognition": "rekognition:Rekognition",
    "rekognition-custom": "rekognition:RekognitionCustom",
    "azure-custom-vision": "azure:CustomVision",
    "azure-image-analysis": "azure:ImageAnalysis",
    "hf-endpoint": "hugging_face:HuggingFace",
    "chat": "openai_api:Chat",
    "openai-moderation": "openai_api:Moderation",
    "gradio": "gradio:GradioApp",
    "oip": "open_inference:OpenInference",
    "tf-serving": "tf_serving:TensorFlowServing",
    "torchserve": "torchserve:TorchServe",
}
_COMMON_OPTIONS = ("concurrency", "rate", "timeout", "header", "setting_variable", "remote", *OAUTH_OPTIONS)


def open_service(spec: str, options: VictimOptions, pixels: PixelFormat) -> Service | None:
    """Return a connected adapter for the TARGET argument `spec`, or None if `spec` does not name a service."""
    if options.from_curl:
        spec, options = apply_curl_example(spec, options, pixels.media_type)
    adapter_name, _, url = spec.partition(":")
    if adapter_name.lower() not in ADAPTERS:
        return None
    adapter: type[Service] = pkgutil.resolve_name(f"{__package__}.{ADAPTERS[adapter_name.lower()]}")
    _validate_options(options, pixels, adapter)
    service = adapter(url if adapter.adapter_name else spec, options, pixels)
    try:
        if service.oauth_session:
            service.oauth_session.get_token()  # report invalid OAuth credentials before any query is counted
        service.connect_to_server()
        service.batch_size = options.batch_size or service.batch_size
        if service.batch_size > service.limits.max_batch_size:
            raise UsageError(
                f"--batch-size must be at most {service.limits.max_batch_size} for this service, got "
                f"{service.batch_size}"
            )
    except BaseException:
        service.close()
        raise
    service.concurrency = options.concurrency or max(1, service.default_images_in_flight // service.batch_size)
    arguments = (
        service.arguments
        + format_option_arguments(options, adapter.adapter_options + _COMMON_OPTIONS)
        + service.secrets.arguments
    )
    service.info = replace(service.info, service_arguments=arguments)
    return service


def format_option_arguments(options: ServiceOptions, option_names: Collection[str]) -> list[str]:
    """Return the command-line arguments for the options in `option_names` that differ from their defaults.

    Options that are excluded from `repr` may contain secrets, and are omitted.
    """
    arguments = []
    for option in fields(ServiceOptions):
        value = getattr(options, option.name)
        if option.name not in option_names or not option.repr or value == option.default:
            continue
        arguments += [to_flag(option.name)] if value is True else [to_flag(option.name), str(value)]
    return arguments


def reject_unsupported_options(
    options: ServiceOptions, supported_names: Collection[str], victim_description: str
) -> None:
    """Raise `UsageError` if a service option that is not in `supported_names` has been set."""
    for option in fields(ServiceOptions):
        if option.name not in supported_names and getattr(options, option.name) != option.default:
            raise UsageError(f"{to_flag(option.name)} does not apply to {victim_description}")


def _validate_options(options: VictimOptions, pixels: PixelFormat, adapter: type[Service]) -> None:
    if not pixels.is_quantized:
        raise UsageError("--pixels float requires a local model; a service receives 8-bit images")
    reject_unsupported_options(
        options, _COMMON_OPTIONS + adapter.adapter_options, adapter.adapter_name or "a generic HTTP endpoint"
    )
    for name in NORMALIZATION_OPTIONS:
        if getattr(options, name) and not adapter.has_tensor_input:
            raise UsageError(f"{to_flag(name)} requires a model with tensor input; this service receives image files")
