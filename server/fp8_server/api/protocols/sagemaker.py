"""`/invocations`, the one route to which SageMaker sends every request."""

from typing import ClassVar

from fp8_server.api.http.exchange import GenerationRoute, Translation
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.chat import Chat, ChatBody
from fp8_server.api.protocols.completions import Completion, CompletionBody
from fp8_server.api.protocols.openai import ConventionalBody
from fp8_server.api.protocols.tgi import Generate, RootBody


class InvocationBody(ConventionalBody):
    forms: ClassVar = {"messages": ChatBody, "prompt": CompletionBody, "inputs": RootBody}


def _translate(service: Service, body: ChatBody | CompletionBody | RootBody) -> Translation:
    match body:
        case ChatBody():
            return Chat(service, body)
        case CompletionBody():
            return Completion(service, body)
    return Generate(service, body)


_DESCRIPTION = "A chat if the body has `messages`, a completion if it has `prompt`, or as `/` if it has `inputs`."
ROUTES = [GenerationRoute("/invocations", "SageMaker", _DESCRIPTION, InvocationBody, _translate)]
