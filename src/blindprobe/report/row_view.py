"""View models for the HTML report: a row with its predictions, scores and saved file."""

from collections.abc import Sequence
from dataclasses import dataclass

from blindprobe.formatting import format_number
from blindprobe.store.row import Row, RowDetail, Status

_MIN_DISPLAYED_SCORE = 0.001


@dataclass(frozen=True)
class PredictionView:
    labels: str  # the predicted labels, joined by `|`
    top_scores: Sequence[tuple[str, float | None]]  # (label, score); the score is None for a label-only response
    raw_text: str = ""  # the output text of a chat model
    is_refusal: bool = False

    @property
    def text(self) -> str:
        if self.is_refusal:
            return "refused"
        return self.labels.replace("|", ", ") or "no label"

    @property
    def confidence(self) -> str:
        """The score of each predicted label, or an empty string if the response has no scores."""
        return ", ".join(filter(None, map(self.format_label_score, self.labels.split("|"))))

    def format_label_score(self, label: str) -> str:
        return format_score(dict(self.top_scores).get(label))


@dataclass(frozen=True)
class RowView:
    row: Row
    detail: RowDetail

    @property
    def file(self) -> str:
        return self.row.file or self.row.ceiling_file

    @property
    def clean_prediction(self) -> PredictionView | None:
        """The prediction for the clean image, or None if it got no response."""
        row, detail = self.row, self.detail
        if not (row.clean_label or detail.clean_scores or row.status.is_final):
            return None
        return PredictionView(row.clean_label, detail.clean_scores, detail.clean_text)

    @property
    def final_prediction(self) -> PredictionView | None:
        """The prediction for the saved file or, without one, for the best candidate. None if no attack completed."""
        row, detail = self.row, self.detail
        if row.ceiling_file:
            return PredictionView(detail.white_box_label, detail.white_box_scores)
        if row.status in (Status.ALREADY_WRONG, Status.NOT_APPLICABLE) or not row.status.is_final:
            return None
        return PredictionView(row.final_label, detail.final_scores, detail.final_text, row.status is Status.ABSTAINED)

    @property
    def goal_label_scores(self) -> list[tuple[str, str]]:
        """Each target label, or else each goal label, with its clean and final score as text."""
        labels = self.detail.target_labels or self.detail.goal_labels
        return [(label, self._format_score_change(label)) for label in labels]

    def _format_score_change(self, label: str) -> str:
        scores = [
            prediction.format_label_score(label)
            for prediction in (self.clean_prediction, self.final_prediction)
            if prediction is not None
        ]
        if not any(scores):
            return ""
        return " → ".join(score or "not visible" for score in scores)


def format_score(score: float | None) -> str:
    if score is None:
        return ""
    return f"<{_MIN_DISPLAYED_SCORE}" if 0 < score < _MIN_DISPLAYED_SCORE else format_number(score)
