"""Load a Hugging Face image classifier with its preprocessing and class names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from blindprobe.errors import UsageError, summarize_error
from blindprobe.hub import load_with_cache_fallback
from blindprobe.options.victim import VictimOptions
from blindprobe.victims.local import zero_shot
from blindprobe.victims.local.hf_preprocessing import infer_hf_preprocessing
from blindprobe.victims.local.model_spec import LoadedModel, ModelSpec


def load_hf_model(name: str, options: VictimOptions) -> LoadedModel:
    """Load the classifier or zero-shot model `name`, which is a hub repository or a local directory."""
    directory = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not directory.is_dir():
        raise UsageError(f"no such directory: {name}")
    source = str(directory) if directory.is_dir() else name
    with _wrap_load_errors(name):
        config = _load_pretrained_component(transformers.AutoConfig, source)
    load_model = _load_zero_shot_model if zero_shot.is_image_text_model(config) else _load_classifier
    module, spec = load_model(name, source, options)
    return LoadedModel(module.eval(), spec, None if directory.is_dir() else name)


def _load_classifier(name: str, source: str, options: VictimOptions) -> tuple[Any, ModelSpec]:
    if options.prompt:
        raise UsageError(f"--prompt applies only to CLIP and SigLIP models; hf:{name} has a classifier head")
    model, processor = _load_model_and_processor(transformers.AutoModelForImageClassification, name, source)
    geometry, normalization = infer_hf_preprocessing(processor, getattr(model.config, "num_channels", 3))
    is_multi_label = model.config.problem_type == "multi_label_classification"
    score_scale = "probabilities" if is_multi_label else "logits"
    return model, ModelSpec(
        geometry=geometry,
        normalization=normalization,
        class_names=_get_class_names(model.config),
        score_scale=score_scale,
        is_multi_label=is_multi_label,
    )


def _load_zero_shot_model(name: str, source: str, options: VictimOptions) -> tuple[Any, ModelSpec]:
    prompts = zero_shot.build_class_prompts(name, options)
    model, processor, tokenizer = load_image_text_model(name, source)
    with _wrap_load_errors(name):
        classifier = zero_shot.ZeroShotClassifier(model, tokenizer, prompts)
    geometry, normalization = infer_hf_preprocessing(processor, 3)
    notice = f"Each class is scored by the similarity between the image and a prompt such as {prompts[0]!r}."
    return classifier, ModelSpec(geometry=geometry, normalization=normalization, score_scale="logits", notices=[notice])


def load_image_text_model(name: str, source: str) -> tuple[Any, Any, Any]:
    """Return the CLIP or SigLIP model at `source`, its image processor and its tokenizer. Errors mention `name`."""
    model, processor = _load_model_and_processor(transformers.AutoModelForZeroShotImageClassification, name, source)
    with _wrap_load_errors(name):
        return model.eval(), processor, _load_pretrained_component(transformers.AutoTokenizer, source)


def _load_model_and_processor(auto_class: Any, name: str, source: str) -> tuple[Any, Any]:
    """Return the model and its image processor. Raise `UsageError` if any weights are missing."""
    with _wrap_load_errors(name):
        model, loading_info = _load_pretrained_component(auto_class, source, output_loading_info=True)
        processor = _load_pretrained_component(transformers.AutoImageProcessor, source)
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise UsageError(f"hf:{name} is not a trained classifier: it has no weights for {missing_keys[0]}")
    return model, processor


def _load_pretrained_component(auto_class: Any, source: str, **arguments: Any) -> Any:
    return load_with_cache_fallback(lambda: auto_class.from_pretrained(source, trust_remote_code=False, **arguments))


@contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    """Convert exceptions to `UsageError`, and suppress transformers' warnings.

    Those warnings concern published settings, such as SigLIP's token IDs, that the user cannot change.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # transformers, the hub client and its transport have no common exception class
        raise UsageError(f"cannot load hf:{name} as an image classifier: {summarize_error(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _get_class_names(config: Any) -> dict[str, list[str]]:
    names_by_label = {str(index): str(name) for index, name in sorted(config.id2label.items())}
    if len(names_by_label) == 1:  # a single logit is the score of class 1 in a binary classifier
        names_by_label = {"0": f"not {names_by_label['0']}", "1": names_by_label["0"]}
    # transformers generates the placeholders LABEL_0, LABEL_1 and so on for a model without class names.
    if all(name.removeprefix("not ").startswith("LABEL_") for name in names_by_label.values()):
        return {}
    return {index: [*name.split(", "), name] for index, name in names_by_label.items()}
