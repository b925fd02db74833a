"""Speaks Chat Completions, to OpenAI and to the servers that imitate it."""

import os
from collections.abc import Sequence
from typing import Any

import openai

from agent_reach.background import BackgroundLoop
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.tokens import shorten
from agent_reach.catalog.wire import Definition
from agent_reach.config import ReachConfig
from agent_reach.errors import ModelError
from agent_reach.models.chat_format import from_chat, to_chat
from agent_reach.models.messages import Message


class OpenAIChat:
    """The SDK's connections belong to one event loop, so requests from every loop are made on this one's own."""

    def __init__(self, config: ReachConfig) -> None:
        base_url = config.base_url or os.environ.get("OPENAI_BASE_URL")
        key = config.api_key.get_secret_value() if config.api_key else os.environ.get("OPENAI_API_KEY")
        if not key and not base_url:
            raise ModelError(
                f"There is no API key for {config.model}. Set OPENAI_API_KEY or api_key, "
                "or set base_url to another OpenAI-compatible server."
            )
        self._model = config.model
        self._client = openai.AsyncOpenAI(base_url=base_url, api_key=key or "none")  # local servers want no key
        self._loop = BackgroundLoop()

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Definition], *, schema: Schema | None = None
    ) -> Message:
        request = {"model": self._model, "messages": list(map(to_chat, messages))} | ({"tools": tools} if tools else {})
        body = await self._loop.arun(self._post_for_json(request, schema) if schema else self._post(request))
        try:
            choice, taken_ids = body["choices"][0], {call.id for message in messages for call in message.calls}
            return from_chat(choice["message"], taken_ids, choice.get("finish_reason"))
        except (LookupError, TypeError, AttributeError):
            raise ModelError(f"{self._address} sent no chat completion, but {shorten(str(body), 300)}") from None

    def close(self) -> None:
        self._loop.run(self._client.close())
        self._loop.close()

    async def _post_for_json(self, request: dict[str, Any], schema: Schema) -> Any:
        """With the strictest format that the server takes."""
        formats = [
            {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            {"type": "json_object"},
        ]
        for answer_format in formats:
            try:
                return await self._post(request | {"response_format": answer_format})
            except ModelError as error:
                if getattr(error.__cause__, "status_code", None) not in (400, 422):
                    raise
        return await self._post(request)

    async def _post(self, request: dict[str, Any]) -> Any:
        try:
            # Read as plain JSON, because compatible servers stray from the SDK's types.
            return (await self._client.chat.completions.with_raw_response.create(**request)).http_response.json()
        except openai.APIConnectionError as error:
            raise ModelError(f"Cannot reach {self._address}. Check base_url, and that the server is up.") from error
        except openai.APIStatusError as error:
            hint = {401: " Check the API key.", 404: " Check model and base_url."}.get(error.status_code, "")
            raise ModelError(f"{self._address} refused the request.{hint} {shorten(error.message, 500)}") from error
        except ValueError as error:
            raise ModelError(f"{self._address} did not answer in JSON. Check base_url; most end in /v1.") from error

    @property
    def _address(self) -> str:
        return str(self._client.base_url.copy_with(username=None, password=None, query=None))
