"""Run one reference implementation on a timm model in torch, and print its measurements as JSON.

Every image that reaches the model counts as a query, and the results are evaluated as floats.
"""

import csv
import json
import time
from contextlib import suppress
from pathlib import Path

import cyclopts
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms import Compose

INITIAL_AREA_FRACTION = 0.05  # Square Attack's `p_init`: the paper's value for ImageNet, and blindprobe's default


class QueryLimitReached(Exception):
    pass


def run_torchattacks_square(model, images, labels, eps, budget):
    import torchattacks

    return torchattacks.Square(model, eps=eps, n_queries=budget, p_init=INITIAL_AREA_FRACTION)(images, labels)


def run_art_square(model, images, labels, eps, budget):
    from art.attacks.evasion import SquareAttack

    attack = SquareAttack(
        _make_art_classifier(model, images), eps=eps, max_iter=budget, p_init=INITIAL_AREA_FRACTION, verbose=False
    )
    return images.new_tensor(attack.generate(images.cpu().numpy(), labels.cpu().numpy()))


def run_art_simba(model, images, labels, eps, budget):
    from art.attacks.evasion import SimBA

    classifier = _make_art_classifier(torch.nn.Sequential(model, torch.nn.Softmax(1)), images)
    attack = SimBA(classifier, max_iter=budget, freq_dim=28, stride=7, verbose=False)
    return images.new_tensor(attack.generate(images.cpu().numpy()))


def run_art_hopskipjump(model, images, labels, eps, budget):
    from art.attacks.evasion import HopSkipJump

    attack = HopSkipJump(_make_art_classifier(model, images), norm=np.inf, batch_size=len(images), verbose=False)
    return images.new_tensor(attack.generate(images.cpu().numpy()))


def run_foolbox_hopskipjump(model, images, labels, eps, budget):
    import foolbox

    foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    return foolbox.attacks.HopSkipJumpAttack(constraint="linf").run(foolbox_model, images, labels)


def _make_art_classifier(model, images):
    from art.estimators.classification import PyTorchClassifier

    device_type = "gpu" if images.is_cuda else "cpu"
    loss = torch.nn.CrossEntropyLoss()
    classifier = PyTorchClassifier(
        model, loss, tuple(images.shape[1:]), 1000, clip_values=(0, 1), device_type=device_type
    )
    predict = classifier.predict
    classifier.predict = lambda inputs, **options: predict(inputs.astype(np.float32), **options)  # ART may pass float64
    return classifier


def main(
    attack_name: str,
    model_name: str,
    manifest: Path,
    eps_levels: int,
    budget: int,
    batch_size: int,
    device: str,
    *,
    size: int = 0,
    max_queries: int = 0,
    is_single_core: bool = False,
) -> None:
    clock = time.process_time if is_single_core else time.perf_counter
    if is_single_core:
        torch.set_num_threads(1)
    network = timm.create_model(model_name, pretrained=True)
    config = timm.data.resolve_model_data_config(network) | ({"input_size": (3, size, size)} if size else {})
    *pixel_transforms, normalize = timm.data.create_transform(**config).transforms
    model = torch.nn.Sequential(normalize, network).eval().to(device)
    query_count, misclassified_count, start_time = 0, 0, None

    def count_queries(_, inputs):
        nonlocal query_count, start_time
        start_time = start_time or clock()
        if max_queries and query_count >= max_queries:
            raise QueryLimitReached
        query_count += len(inputs[0])

    model.register_forward_pre_hook(count_queries)
    with manifest.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with suppress(QueryLimitReached), torch.no_grad():
        for batch_rows in (rows[offset : offset + batch_size] for offset in range(0, len(rows), batch_size)):
            images = torch.stack(
                [Compose(pixel_transforms)(Image.open(row["image"]).convert("RGB")) for row in batch_rows]
            )
            images = images.to(device)
            if "label" in batch_rows[0]:
                labels = torch.tensor([int(row["label"]) for row in batch_rows], device=device)
            else:  # This forward pass is not counted as a query, and serves as the device warm-up.
                labels = network(normalize(images)).argmax(1)
            adversarial_images = globals()["run_" + attack_name.replace("-", "_")](
                model, images, labels, eps_levels / 255, budget
            )
            misclassified_count += int((model(adversarial_images).argmax(1) != labels).sum())
    print(
        json.dumps(
            {
                "query_count": query_count,
                "misclassified_count": misclassified_count,
                "attack_seconds": clock() - start_time,
            }
        )
    )


if __name__ == "__main__":
    cyclopts.run(main)
