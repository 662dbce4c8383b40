"""The state that a sweep's configurations share: the cap, the surrogate selection, and the clean responses."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.run import RunHooks
from blindprobe.responses.response import Response
from blindprobe.store.run_store import RunStore
from blindprobe.sweeping.configurations import Configuration
from blindprobe.sweeping.defended_victim import DefendedVictim
from blindprobe.sweeping.directory import count_sent_queries


class SweepHooks(RunHooks):
    """The run hooks of one configuration.

    `earlier_preflights` holds the configurations that have already run in this process, and so have just confirmed
    that the victim is the model that produced their rows. `check_preflight` may raise to prevent the attacks.
    """

    def __init__(
        self,
        sweep_directory: Path,
        configuration: Configuration,
        earlier_preflights: Mapping[Configuration, PreflightResult],
        check_preflight: Callable[[PreflightResult], None],
    ) -> None:
        self._sweep_directory = sweep_directory
        self._configuration = configuration
        self._earlier_preflights = earlier_preflights
        self._check_preflight = check_preflight
        self.sweep_directory = str(sweep_directory)
        self.external_sent_count = count_sent_queries(sweep_directory, excluded_directory=configuration.directory)
        self.reference_preflight = earlier_preflights.get(configuration.undefended_configuration)
        self.preflight: PreflightResult | None = None

    def on_preflight_start(self, context: RunContext) -> None:
        victim, defense = context.victim, self._configuration.defense
        for earlier_configuration in self._earlier_preflights:
            if earlier_configuration.defense == defense:
                self._copy_clean_responses(earlier_configuration, context.store, None)
            elif (
                earlier_configuration.defense is None
                and isinstance(victim, DefendedVictim)
                and not victim.defense.is_input_transform
            ):
                self._copy_clean_responses(earlier_configuration, context.store, victim)
        if isinstance(victim, DefendedVictim) and victim.noise_source is not None:
            # Continue each image's noise sequence, so that the noise of a stored response is not sampled again.
            victim.noise_source.query_counts = context.store.count_responses()

    def on_attack_start(self, preflight: PreflightResult) -> None:
        self._check_preflight(preflight)
        # Drop the surrogates, which would otherwise stay in memory for every configuration.
        self.preflight = replace(preflight, surrogates=())

    def _copy_clean_responses(
        self, source: Configuration, store: RunStore, defended_victim: DefendedVictim | None
    ) -> None:
        """Copy the clean responses that `store` lacks from `source`, applying the defense of `defended_victim`."""
        existing_queries = set(store.list_clean_queries())
        with RunStore(self._sweep_directory / source.directory) as source_store, store.open_transaction():
            for digest, repeat_index in set(source_store.list_clean_queries()) - existing_queries:
                stored_response = source_store.load_response(digest.hex(), repeat_index)
                response = (
                    stored_response if defended_victim is None else defended_victim.transform_response(stored_response)
                )
                if isinstance(response, Response):
                    store.save_response(digest.hex(), repeat_index, digest, response)
