"""Hash the code of a torch module, so that a run is not resumed with equal weights but different code."""

import contextlib
from typing import Any

from blindprobe.devices import CPU_DEVICE
from blindprobe.victims.local.fingerprint import compute_fingerprint, hash_stable_entries
from blindprobe.victims.local.model_spec import ModelSpec
from blindprobe.victims.local.module_copy import ensure_on_device
from blindprobe.victims.local.random_state import preserve_random_state
from blindprobe.victims.local.torch_runtime import TorchRuntime


def hash_module_code(model: Any, spec: ModelSpec) -> str:
    """Hash the bytecode, attributes and globals of `model`, without the state that a forward pass changes."""
    with contextlib.suppress(Exception):  # `move_runtime` reports a module that cannot be copied
        model = ensure_on_device(model, CPU_DEVICE)
    runtime = TorchRuntime(model)
    fingerprints = []
    with runtime.use_eval_mode(), preserve_random_state():
        for probe in spec.create_probes()[:2]:
            with contextlib.suppress(Exception):  # the first query reports a module that cannot run
                runtime.run_inference(probe)
            fingerprints.append(compute_fingerprint(model))
    return hash_stable_entries(*fingerprints)
