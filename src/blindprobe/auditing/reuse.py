"""Decide whether a gate may pass on what an earlier command stored: finished rows, and a service's journal."""

from blindprobe.auditing.context import RunContext
from blindprobe.auditing.preflight import resume
from blindprobe.auditing.preflight.steps import PreflightResult
from blindprobe.auditing.preflight.victim_identity import IdentityStatus
from blindprobe.auditing.row_tracker import RowTracker
from blindprobe.engine.journal import derive_trial_key
from blindprobe.store import metadata
from blindprobe.store.row import Status, is_failed_search


def confirm_reused_results(context: RunContext, preflight: PreflightResult, tracker: RowTracker) -> bool:
    """Return whether everything that this command reuses is known to come from the current victim.

    Under a gate, the unconfirmed rows of a local victim are reopened instead, because that costs no money.
    """
    store, status = context.store, preflight.identity_status
    store.set_metadata(metadata.VICTIM_IDENTITY, resume.describe_victim(context.victim))
    # The flag is never cleared by later evidence, because that evidence may come from a different victim.
    is_unconfirmable = store.get_metadata(metadata.HAS_UNCONFIRMABLE_ROWS)
    is_confirmed = status is IdentityStatus.CONFIRMED
    if not is_confirmed and (tracker.get_failed_searches() or _reuses_ambiguous_journal(context, preflight, tracker)):
        is_unconfirmable |= status is IdentityStatus.NO_EVIDENCE
    else:
        is_confirmed = not is_unconfirmable

    if not is_confirmed and context.plan.options.has_gate and not context.victim.info.is_remote:
        excluded_statuses = (Status.ALREADY_WRONG, Status.NOT_APPLICABLE)
        tracker.reopen_rows(
            [row for row in tracker.get_rows() if is_failed_search(row) or row.status in excluded_statuses]
        )
        store.delete_all_responses()
        is_confirmed, is_unconfirmable = True, False
    store.set_metadata(metadata.HAS_UNCONFIRMABLE_ROWS, is_unconfirmable)
    return is_confirmed


def _reuses_ambiguous_journal(context: RunContext, preflight: PreflightResult, tracker: RowTracker) -> bool:
    """Return whether an unfinished search will replay responses of a service that its clean scores do not identify."""
    if not context.victim.info.is_remote or not preflight.properties.schema.has_rounded_scores:
        return False
    is_unbatched = preflight.properties.is_batch_dependent
    return any(
        context.store.list_response_digests(
            derive_trial_key(sample.name, attack, is_unbatched, is_reverification=False)
        )
        for sample in preflight.samples
        for attack in tracker.get_pending_attacks(sample.name, context.plan.attacks)
    )
