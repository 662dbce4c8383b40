"""The optional parameters of a chat request, which are lowered or omitted once the server rejects them."""

import threading

# Log-probability parameters in order of preference. The protocol limits `top_logprobs` to 20, and some Azure
# deployments limit it to 5.
_LOGPROB_PARAMETERS: tuple[dict[str, int], ...] = (
    {"logprobs": True, "top_logprobs": 20},
    {"logprobs": True, "top_logprobs": 5},
    {"logprobs": True, "top_logprobs": 2},
    {"logprobs": True},
    {},
)


class OptionalParameters:
    """Thread-safe: concurrent rejections of the same values reduce them only once."""

    def __init__(self) -> None:
        self._temperature_parameters = {"temperature": 0}
        self._logprob_index = 0
        self._lock = threading.Lock()

    def get_values(self) -> dict[str, int]:
        with self._lock:
            return self._temperature_parameters | _LOGPROB_PARAMETERS[self._logprob_index]

    def reduce_rejected_parameter(self, sent_values: dict[str, int], error_text: str) -> bool:
        """Lower or omit the parameter of `sent_values` that `error_text` names. Return whether it names one."""
        error_text = error_text.lower()
        with self._lock:
            if "temperature" in sent_values and "temperature" in error_text:
                self._temperature_parameters = {}
                return True
            if "logprobs" in sent_values and "logprob" in error_text:
                rejected_values = {name: value for name, value in sent_values.items() if name != "temperature"}
                self._logprob_index = max(self._logprob_index, _LOGPROB_PARAMETERS.index(rejected_values) + 1)
                return True
        return False
