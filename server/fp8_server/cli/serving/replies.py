"""The flags that shape prompts and replies: the conventions, the chat template and the sampling defaults."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fp8_server.cli.flags import ours
from fp8_server.conventions import CONVENTIONS

_PANEL = "Replies"


def read_flags(
    default_conventions: str,
    conventions: Annotated[
        Literal["tgi", "openai"] | None, ours(_PANEL, "conventions", "Whose defaults: tgi or openai.", "NAME")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, ours(_PANEL, "served-model-name", "The model's names in the API.", "NAME")
    ] = None,
    chat_template: Annotated[str | None, ours(_PANEL, "chat-template", "A Jinja file, or its text.", "FILE")] = None,
    default_chat_template_kwargs: Annotated[
        str | None, ours(_PANEL, "default-chat-template-kwargs", "Variables for the chat template.", "JSON")
    ] = None,
    generation_config: Annotated[
        str | None, ours(_PANEL, "generation-config", "Sampling defaults: auto, vllm (none) or a folder.", "FROM")
    ] = None,
    override_generation_config: Annotated[
        str | None, ours(_PANEL, "override-generation-config", "Sampling defaults that win over those.", "JSON")
    ] = None,
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"] | None,
        ours(_PANEL, "logprobs-mode", "raw_logprobs or processed_logprobs.", "MODE"),
    ] = None,
    tool_call_parser: Annotated[
        str | None, ours(_PANEL, "tool-call-parser", "By default, found from the template.", "NAME")
    ] = None,
    reasoning_parser: Annotated[
        str | None, ours(_PANEL, "reasoning-parser", "By default, found from the template.", "NAME")
    ] = None,
) -> dict[str, Any]:
    """The fields of `Settings` that these flags decide."""
    chosen = CONVENTIONS[conventions or default_conventions]
    if logprobs_mode:
        chosen = replace(chosen, raw_logprobs=logprobs_mode == "raw_logprobs")
    if generation_config:
        chosen = replace(chosen, checkpoint_sampling=generation_config != "vllm")
    if reasoning_parser:
        chosen = replace(chosen, splits_reasoning=True)
    return {
        "conventions": chosen,
        "served_model_names": tuple(served_model_name or ()),
        "chat_template": _template_text(chat_template) if chat_template else None,
        "default_chat_template_kwargs": _json_object(default_chat_template_kwargs, "--default-chat-template-kwargs"),
        "generation_config_folder": _config_folder(generation_config),
        "override_generation_config": _json_object(override_generation_config, "--override-generation-config"),
        "tool_call_parser": tool_call_parser,
        "reasoning_parser": reasoning_parser,
    }


def _template_text(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--chat-template takes a UTF-8 file or a template's text: {error}.") from None


def _config_folder(given: str | None) -> str | None:
    if given in (None, "auto", "vllm"):
        return None
    folder = Path(given).expanduser()
    if not (folder / "generation_config.json").is_file():
        raise ValueError(f"--generation-config takes auto, vllm or a folder with generation_config.json: {given!r}.")
    return str(folder)


def _json_object(given: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(given or "{}")
    except ValueError as error:
        raise ValueError(f"{flag} is not valid JSON: {error}. Put it in single quotes in a shell.") from None
    if not isinstance(value, dict):
        raise ValueError(f'{flag} takes a JSON object, such as {{"name": false}}.')
    return value
