"""`reach chat`."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import chain
from typing import Annotated

import typer

from agent_reach.agent.agent import Agent
from agent_reach.agent.history import History
from agent_reach.catalog.context import Caller, Context
from agent_reach.cli.asking import can_ask, decide
from agent_reach.cli.options import AsJson, BaseUrl, ModelName, Scopes, StateFile, ToolFiles, User, context_of, working
from agent_reach.cli.output import complain, print_json
from agent_reach.cli.screen import Screen
from agent_reach.errors import ModelError
from agent_reach.views import reply_data


def chat(
    message: Annotated[str | None, typer.Argument(help="Answer this one message, and exit.")] = None,
    tools: ToolFiles = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    conversation: Annotated[str | None, typer.Option(help="Go on with this conversation, or start it.")] = None,
    user: User = None,
    scope: Scopes = None,
    state: StateFile = None,
    as_json: AsJson = False,
) -> None:
    """Talk to a model that has your tools. End with Ctrl-D or "exit"."""
    context, conversation = context_of(user, scope), conversation or f"chat-{secrets.token_hex(4)}"
    with working(tools, model=model, base_url=base_url, state=state) as agent:
        history = agent.reach._loop.run(History.load(agent.reach._state, Caller.of(context, conversation).owner))
        opening = [None] * history.is_open  # it first goes on from where it was left
        for text in chain(opening, _typed_messages()) if message is None else [message]:
            try:
                _turns(agent, text, context, conversation, as_json=as_json)
            except ModelError as error:
                if message is not None or not can_ask():
                    raise
                complain(str(error))


def _typed_messages() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing
    with suppress(EOFError):
        while (text := input("> " if can_ask() else "").strip()).lower() not in ("exit", "quit"):
            if text:
                yield text


def _turns(agent: Agent, text: str | None, context: Context, conversation: str, *, as_json: bool) -> None:
    """The answer to `text`, and to each round of approvals after it."""
    while True:
        screen = Screen(sys.stdout)
        with redirect_stdout(sys.stderr):
            if as_json:
                turn = agent.resume if text is None else partial(agent.chat, text)
                reply = turn(context=context, conversation=conversation)
            else:
                reply = screen.show(agent.stream(text, context=context, conversation=conversation))
        if as_json:
            print_json(reply_data(reply) | {"conversation": conversation})
        if as_json or not (reply.pending and can_ask()):
            return
        with redirect_stdout(sys.stderr):
            for waiting in reply.pending:
                decide(agent.reach, waiting)
        text = None
