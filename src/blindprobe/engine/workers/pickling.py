"""Pickle the worker setup, for workers that share neither memory nor a file system with the main process."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

import cloudpickle

from blindprobe.arrays import Array
from blindprobe.engine.workers.messages import WorkerSetup
from blindprobe.errors import UsageError, VictimError, summarize_error
from blindprobe.loading import find_user_modules
from blindprobe.responses.response import Response
from blindprobe.victims.base import Victim, VictimInfo


@dataclass(kw_only=True, eq=False)
class _VictimStub(Victim):
    """Describes a Python function or a service to a worker, without its code or its secrets."""

    def query_images(self, images: Array) -> list[Response | VictimError]:
        raise NotImplementedError("a victim stub cannot be queried; its queries are relayed to the main process")


def serialize_setup(setup: WorkerSetup) -> bytes:
    """Return `setup` pickled, with the user's modules included by value. Raises `UsageError` if that fails."""
    if not (victim := setup.trial_runner.victim).info.is_picklable:
        info = VictimInfo(
            description="",
            geometry=victim.info.geometry,
            class_names=victim.info.class_names,
            is_remote=victim.info.is_remote,
        )
        stub = _VictimStub(info=info, batch_size=victim.batch_size)
        setup = replace(setup, trial_runner=replace(setup.trial_runner, victim=stub))
    with ExitStack() as stack:
        for name in find_user_modules() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            return bytes(cloudpickle.dumps(setup))
        except Exception as error:  # pickling a user's model, transform or attack may raise anything
            raise UsageError(
                f"the model or an attack cannot be copied to other processes: {summarize_error(error)}"
            ) from error
