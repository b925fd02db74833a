"""Compares the templates in `server/console/translations` with the source, so that neither can change alone."""

import ast
import re
import tomllib

from agent_reach.server.console.messages import message_templates
from agent_reach.text import has_chinese
from tests.helpers import ROOT

PACKAGE = ROOT / "src" / "agent_reach"
PLACEHOLDER = re.compile(r"\{[a-z_]+\d?\}")
VALUE = "\0"

# Each sentence in these files needs a template, unless it is logged or is an error for a programmer.
TRANSLATED = [
    *("evals/lint.py", "guard/*.py", "execution/*.py", "programs/*.py", "state/*.py", "state/postgres/queue.py"),
    *("engine.py", "handovers.py", "hooks.py", "worker.py", "types/call.py", "catalog/json.py", "accounts/*.py"),
    *("sources/mcp/*.py", "sources/openapi/client.py", "sources/openapi/calling.py", "sources/openapi/responses.py"),
    *("models/errors.py", "models/endpoint.py", "models/api.py", "agent/plans/progress.py"),
]
FOR_PROGRAMMERS = ("log.", "TypeError", "ValueError", "RuntimeError")
# Parts of the strings in those files that the console does not show as messages.
NOT_SHOWN = [
    *("Provide such values", "reach.approve(", "The reach command", "%s did not run"),  # logged later
    *("Run a Python program", "Sign in to this server"),  # descriptions of tools
    *("add #JMESPath", "Page ", "The rest ", "This is the end", "call read_result", "There is 1 page"),  # in results
    *("postgresql://", "a plainer name", "it lists ", "all disabled", "The kinds are"),  # before the server starts
]


def strings_in(path, skipped_calls):
    """A file's strings, with `VALUE` for what is filled in, and without its docstrings."""
    queue = [ast.parse(path.read_text("utf-8"))]
    for node in queue:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else VALUE for part in node.values)
            queue += [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield re.sub(r"\{[a-z:,]*\}", VALUE, node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith(skipped_calls):
            continue
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            queue += ast.iter_child_nodes(node)


def phrases_in(text):
    """The runs of words between values and punctuation. Messages are put together at these places."""
    parts = (part.strip(" .'-") for part in re.split(rf"[{VALUE}\n()]|[.?,:;](?: |$)", text))
    return [part for part in parts if re.search("[a-z]", part)]


def can_be_made_from(text, phrase):
    """Whether `text` has the phrase, or has its first words before a value and the others as that value."""
    halves = ((phrase[: space.start()], phrase[space.end() :]) for space in re.finditer(" ", phrase))
    return phrase in text or any(
        (f"{first} {VALUE}" in text or f"{first}{VALUE}" in text) and can_be_made_from(text, rest)
        for first, rest in halves
    )


def test_every_template_is_of_a_message_in_the_source():
    source = VALUE.join(text for path in PACKAGE.rglob("*.py") for text in strings_in(path, "log."))
    libraries = tomllib.loads((PACKAGE / "server/console/translations/libraries.toml").read_text("utf-8"))
    ours = [each for each in message_templates() if each.english not in libraries.get(each.table, ())]
    phrases = [phrase for template in ours for phrase in phrases_in(VALUE.join(template.literals))]
    assert [phrase for phrase in phrases if not can_be_made_from(source, phrase)] == []


def test_every_sentence_that_a_page_may_show_has_a_template():
    templates = VALUE.join(text for template in message_templates() for text in template.literals)
    strings = [
        text for files in TRANSLATED for path in PACKAGE.glob(files) for text in strings_in(path, FOR_PROGRAMMERS)
    ]
    sentences = [text for text in strings if re.search(r" .*[.?]\s*$", text, re.S)]
    shown = [text for text in sentences if not any(part in text for part in NOT_SHOWN)]
    assert len(shown) > 250
    assert [text for text in shown if not all(can_be_made_from(templates, each) for each in phrases_in(text))] == []


def test_every_template_is_unique_and_its_wordings_use_only_its_placeholders():
    templates = message_templates()
    assert len({template.english for template in templates}) == len(templates)
    for template in templates:
        assert template.table in ("sentences", "continuations", "advice", "clauses")
        assert template.pattern.groups == len(names := set(PLACEHOLDER.findall(template.english))), template
        assert set(PLACEHOLDER.findall(" ".join([template.chinese, *(template.for_person or ())]))) <= names, template
        assert has_chinese(template.chinese) or not re.search("[a-z]", "".join(template.literals)), template
