"""From a request's wish for more or less reasoning to the variables that its template reads."""

import re

from fp8_server.text.errors import ChatTemplateError
from fp8_server.text.prompts.templates import SAMPLE_SECONDS, ChatTemplate, Json

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_STRENGTHS = ("low", "medium", "high", "xhigh")  # Muse Glimmer's. Its template would write any word into the prompt.


class Switches:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._effort_variable = "reasoning_effort"
        self.efforts: tuple[str, ...] = ()
        if "reasoning_effort" in template.variables:
            # Templates refuse or replace the efforts that their model was not trained on, and agents send one unasked.
            self.efforts = tuple(filter(self._takes, _EFFORTS))
        elif "reasoning_strength" in template.variables:
            self._effort_variable = "reasoning_strength"
            self.efforts = _STRENGTHS

    def variables(self, effort: str | None, thinking: bool | None, given: Json) -> Json:
        """Those that the request has `given` win."""
        read = self._template.variables
        if thinking is None and effort is not None:
            thinking = effort != "none"
        variables: Json = {} if thinking is None else {"enable_thinking": thinking}
        if thinking is not None and self.efforts and read.isdisjoint(("enable_thinking", "thinking")):
            effort = (effort or "high") if thinking else "none"  # It is the only switch.
        if effort is not None:
            variables[self._effort_variable] = self._nearest(effort)
        variables |= given
        if "enable_thinking" in variables and "enable_thinking" not in read:
            variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek's name for it.
        return variables

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. A wish for some reasoning never becomes `none`."""
        taken = [each for each in reversed(self.efforts) if each != "none" or effort == "none"]
        if effort not in _EFFORTS or not taken:
            return effort
        return min(taken, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))

    def _takes(self, effort: str) -> bool:
        thinking = effort != "none"
        prompt = self._sample(effort, thinking)
        if prompt is None:
            return False
        if prompt != self._sample("unknown", thinking):
            return True
        # The template fell to its default. GLM-5.3's is `max`, however little was asked for.
        named = set(re.findall(r"effort\W+(\w+)", prompt.lower())).intersection(_EFFORTS)
        return effort in named or not named

    def _sample(self, effort: str, thinking: bool) -> str | None:
        variables = {"reasoning_effort": effort, "enable_thinking": thinking}
        try:
            return self._template.render(
                [{"role": "user", "content": "x"}], variables=variables, seconds=SAMPLE_SECONDS
            )
        except ChatTemplateError:
            return None
