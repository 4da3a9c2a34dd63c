"""Between text and tokens: `/tokenize` in TGI's form and in vLLM's, `/chat_tokenize` and `/detokenize`."""

import itertools
import re
from json.encoder import encode_basestring_ascii as json_string
from typing import ClassVar

from pydantic import Field

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.exchange import TextRoute, to_json
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.chat import ChatBody
from fp8_server.api.protocols.openai import OpenAiErrorsBody
from fp8_server.text.fields.prompts import ChatFields, PromptFields
from fp8_server.text.fields.sampling import check_token_ids
from fp8_server.text.schema import Items, known_fields

_MAX_DECODED_TOKENS = 2_000_000


class VllmBody(OpenAiErrorsBody):
    without_effect = ("model",)


class TokenizeInputs(Body):
    without_effect = ("parameters",)

    inputs: str = Field(min_length=1, examples=["The capital of France is"])


class TokenizePrompt(VllmBody, PromptFields):
    prompt: str
    return_token_strs: bool = False


class TokenizeMessages(VllmBody, ChatFields):
    return_token_strs: bool = False


class TokenizeBody(Body):
    forms: ClassVar = {"inputs": TokenizeInputs, "prompt": TokenizePrompt, "messages": TokenizeMessages}


class ChatTokenizeBody(Body, ChatFields):
    without_effect = tuple(known_fields(ChatBody))  # TGI's clients send a whole chat request.


class DetokenizeBody(VllmBody):
    tokens: Items[int] = Field(max_length=_MAX_DECODED_TOKENS)


def _tokenize(service: Service, body: TokenizeInputs | TokenizePrompt | TokenizeMessages) -> str:
    match body:
        case TokenizeInputs():
            return _listed_tokens(service, body.inputs, add_special_tokens=True)
        case TokenizePrompt():
            token_ids = service.vocabulary.encode(body.prompt, body.add_special_tokens)
            token_ids = token_ids[-(body.kept_tokens(service.max_input_tokens) or 0) :]
        case TokenizeMessages():
            token_ids = service.chat.prompt(body.conversation(service.settings.conventions, service.max_input_tokens))
    spellings = list(map(service.vocabulary.tokenizer.id_to_token, token_ids)) if body.return_token_strs else None
    limit = service.info.max_total_tokens
    return to_json({"count": len(token_ids), "max_model_len": limit, "tokens": token_ids, "token_strs": spellings})


def _chat_tokenize(service: Service, body: ChatTokenizeBody) -> str:
    conversation = body.conversation(service.settings.conventions, service.max_input_tokens)
    text = service.chat.render(conversation)
    tokens = _listed_tokens(service, text, body.add_special_tokens, conversation.truncate)
    return f'{{"tokenize_response":{tokens},"templated_text":{json_string(service.chat.escaper.unescape(text))}}}'


def _detokenize(service: Service, body: DetokenizeBody) -> str:
    check_token_ids(body.tokens, service.info.vocab_size, "tokens")
    return to_json({"prompt": service.vocabulary.decode(body.tokens)})


def _listed_tokens(service: Service, text: str, add_special_tokens: bool, kept: int | None = None) -> str:
    """As TGI lists them, with offsets in UTF-8 bytes. The escaper's marks take no room."""
    escaper = service.chat.escaper
    encoding = service.vocabulary.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    widths = [len(character.encode()) for character in text]
    for mark in re.finditer(escaper.mark, text):
        widths[mark.start() : mark.end()] = [0] * len(escaper.mark)
    byte_at = [0, *itertools.accumulate(widths)]
    # A token at a time, and not one call of json.dumps, so that other threads get their turns.
    entries = [
        f'{{"id":{token_id},"text":{json_string(escaper.unescape(text[start:stop]))},'
        f'"start":{byte_at[start]},"stop":{byte_at[stop]}}}'
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
    return f"[{','.join(entries[-(kept or 0) :])}]"


ROUTES = [
    TextRoute("/tokenize", "Tokens", "Tokenize TGI's `inputs`, or `prompt` or `messages`.", TokenizeBody, _tokenize),
    TextRoute("/chat_tokenize", "Tokens", "Show a chat's prompt and its tokens.", ChatTokenizeBody, _chat_tokenize),
    TextRoute("/detokenize", "Tokens", "Turn token ids into text, with special tokens.", DetokenizeBody, _detokenize),
]
