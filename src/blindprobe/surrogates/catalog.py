"""Names of the default surrogates, and parsing of `--surrogates`."""

from blindprobe.errors import UsageError

# Diverse architectures and training recipes, so that at least one is likely to resemble the victim.
DEFAULT_SURROGATES = (
    "resnet18.a1_in1k",
    "deit_small_patch16_224.fb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "convnext_tiny.fb_in1k",
    "efficientnet_b0.ra_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
# Added to the defaults if the victim's classes are not ImageNet's. Neither was trained on ImageNet's labels.
DINO = "vit_small_patch14_dinov2.lvd142m"
CLIP = "vit_base_patch32_clip_quickgelu_224.openai"
IMAGE_ENCODERS = (DINO, CLIP)
# Added to the default surrogates if the victim's labels are descriptive words.
IMAGE_TEXT_ENCODER = "hf:google/siglip-base-patch16-224"
SURROGATES_ENV_VAR = "BLINDPROBE_SURROGATES"


def parse_surrogate_names(option: str | None) -> list[str]:
    """Return the distinct model names in the value of `--surrogates`, with `default` and `imagenet` expanded."""
    names = [
        name
        for item in _split_option(option)
        for name in (DEFAULT_SURROGATES if item in ("default", "imagenet") else [item])
    ]
    return list(dict.fromkeys(names))


def has_default_surrogates(option: str | None) -> bool:
    return "default" in _split_option(option)


def _split_option(option: str | None) -> list[str]:
    text = option or "default"
    if text.strip() == "none":
        return []
    items = [item.strip().removeprefix("timm:") for item in text.split(",")]
    if "none" in items or "" in items:
        raise UsageError(f"--surrogates must be default, imagenet, none, or comma-separated names, not {text!r}")
    return items
