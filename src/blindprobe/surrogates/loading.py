"""Load surrogate models."""

from collections.abc import Sequence

from blindprobe.attacks.surrogate import Surrogate
from blindprobe.devices import choose_device
from blindprobe.errors import UsageError
from blindprobe.extras import require_modules
from blindprobe.loading import load_object


def load_surrogates(
    sources: Sequence[object], device: str | None = None, *, fallback_option: str = "none"
) -> list[Surrogate]:
    """Load `sources` onto `device`. Each is a timm name, hf:NAME, py:FILE:NAME, a torch module or a `Surrogate`.

    Any failure raises `UsageError`, which suggests `--surrogates` with the value `fallback_option`.
    """
    try:
        surrogates = _load_sources(sources)
    except UsageError as error:
        raise UsageError(
            f"cannot load the surrogates: {error}. For a weaker audit without them, pass --surrogates {fallback_option}"
        ) from error
    for surrogate in surrogates:
        surrogate.move_to_device(choose_device(device))
    return surrogates


def _load_sources(sources: Sequence[object]) -> list[Surrogate]:
    resolved_sources = [
        load_object(source) if isinstance(source, str) and source.startswith("py:") else source for source in sources
    ]
    if all(isinstance(source, Surrogate) for source in resolved_sources):
        return [source for source in resolved_sources if isinstance(source, Surrogate)]
    require_modules("torch", "torch", "timm")
    from blindprobe.surrogates.pretrained import print_download_notice

    print_download_notice([source for source in resolved_sources if isinstance(source, str)])
    return list(map(_open_source, sources, resolved_sources, strict=True))


def _open_source(source: object, resolved_source: object) -> Surrogate:
    from blindprobe.surrogates.pretrained import load_pretrained_surrogate
    from blindprobe.surrogates.torch_surrogate import create_module_surrogate

    if isinstance(resolved_source, Surrogate):
        return resolved_source
    if isinstance(resolved_source, str):
        return load_pretrained_surrogate(resolved_source)
    return create_module_surrogate(resolved_source, source if isinstance(source, str) else None)
