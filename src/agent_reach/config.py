"""Defines the settings, and reads them from arguments, `REACH_*` variables and `reach.toml`."""

import base64
import os
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BaseModel,
    BeforeValidator,
    Field,
    ImportString,
    JsonValue,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)
from typing_extensions import override

from agent_reach.errors import ConfigError, did_you_mean, pasting_hint
from agent_reach.providers import DEFAULT_MODEL, PROVIDERS, find_provider

CONFIG_FILE = "reach.toml"
DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
KEYWORDS_ONLY = "keywords"

_PREFIX = "REACH_"
_NOT_SETTINGS = {"REACH_CONFIG"}
_SECRET_PREFIX = "whsec_"
_MIN_SECRET_BYTES = 24

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_SecondsOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=1)]
_PathOrText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, Path) else value)]
_HttpUrl = Annotated[str, AfterValidator(lambda url: str(AnyHttpUrl(url)))]
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _checked_https(url: str) -> str:
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not (is_local or (parts.scheme == "https" and parts.hostname)):
        raise ValueError("it must be an address that starts with https://, unless it is on this machine")
    return url


_HttpsUrl = Annotated[str, AfterValidator(_checked_https)]
_Name = Annotated[str, Field(min_length=1)]


class OidcSetting(BaseModel, extra="forbid"):
    """An OpenID Connect provider whose access tokens are accepted, and which claims describe the caller."""

    issuer: _HttpsUrl
    audience: _Name | Annotated[list[_Name], Field(min_length=1)]
    jwks_url: _HttpsUrl | None = None
    user_claim: _Name = "sub"
    tenant_claim: _Name | None = None
    scopes_claim: str = "scope"
    roles_claim: _Name = "groups"
    roles: dict[str, list[str]] = Field(default_factory=dict)
    request_scopes: list[str] = Field(default_factory=list)
    client_id: _Name | None = None
    client_secret: SecretStr | None = None


def _as_learning_mode(value: object) -> str:
    return {"true": "misses", "false": "off"}.get(str(value).lower(), str(value).lower())


class _TokenSetting(BaseModel, extra="forbid"):
    token: SecretStr
    user: str = ""
    tenant: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    scopes: list[str] = Field(default_factory=list)


def _checked_secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    encoded = text.removeprefix(_SECRET_PREFIX).rstrip("=")
    with suppress(ValueError):
        if len(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _MIN_SECRET_BYTES:
            return SecretStr(text)
    raise ValueError(
        f"it must be at least {_MIN_SECRET_BYTES} random bytes in base64, as from: openssl rand -base64 32"
    )


class WebhookSetting(BaseModel, extra="forbid"):
    """A receiver of webhooks, and the secret that they are signed with."""

    url: _HttpUrl = Field(repr=False)  # it may hold a password
    secret: Annotated[SecretStr, AfterValidator(_checked_secret)]


class ReachConfig(BaseSettings):
    """The settings of a `Reach` or an `Agent`. They cannot be changed once the object is made.

    Pass settings by keyword. An argument overrides an environment variable such as `REACH_ROUTER_TOP_K`, and a variable
    overrides the file. The file is the one that `REACH_CONFIG` names, or else `reach.toml` in the working directory.
    Relative paths in it are resolved from its folder. A variable gives a list or a table as JSON.

    Raises:
        ConfigError: A setting is unknown or has a bad value, or the file cannot be read.
    """

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    model: str = DEFAULT_MODEL
    """The chat model's name, which may have a provider prefix, as in `ollama:qwen3`. A `Reach` alone needs no model."""
    base_url: str | None = None
    """The address of the model's server. By default, the provider's."""
    api_key: SecretStr | None = None
    """The model's API key. By default, the provider's environment variable. It is optional if you set `base_url`."""
    context_window: _Count = 128_000
    """The size of the model's context window, in tokens. For Ollama, the default is 4096."""
    max_answer_tokens: _Count | None = None
    """The longest single answer from the model, in tokens.

    By default the server decides. For Anthropic, the default is 16000, or a quarter of the window if that is less.
    """
    model_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields that are added to the body of each request to the model, such as `{"temperature": 0}`."""
    tool_calling: Annotated[Literal["auto", "native", "json"], _ANY_CASE] = "auto"
    """How the model calls tools.

    `native` uses the provider's tool calling, and `json` is for models that lack it. `auto` switches to JSON if the
    server turns out not to support tools.
    """
    exposure: Annotated[Literal["sticky", "frozen", "all"] | None, _ANY_CASE] = None
    """How the tool list may change during a conversation, which decides how much a provider can cache.

    `sticky` keeps the list until a request needs more tools. `frozen` never changes it, and sends further tools later
    in the conversation. `all` lists every permitted tool, with no routing and no token budget. The default is `frozen`
    for Anthropic, and otherwise `sticky`.
    """
    deferred_loading: bool | None = None
    """Whether the model's server can load tools later in a conversation.

    By default this is assumed only at the provider's own address, since most proxies lack it.
    """
    max_steps: _Count = 10
    """The most model requests that offer tools in one turn."""
    max_corrections: Annotated[int, Field(ge=0)] = 2
    """How many times in a row the model is asked again for an unusable answer, in a chat, a routed step or a plan."""
    max_replans: Annotated[int, Field(ge=0)] = 2
    """How many times the model may plan again after a step fails."""
    step_prompt: str | None = None
    """Your own prompt for the step router. The tools go where it has `{{toolspecs}}`, or else at its end."""

    encoder: _PathOrText = DEFAULT_ENCODER
    """The embedding model for routing: a model's name or folder, `openai:MODEL`, or `keywords` for none.

    The default model is downloaded on first use (470 MB). With `openai:MODEL`, requests and the texts of tools are sent
    to an embeddings endpoint.
    """
    encoder_prefixes: tuple[str, str] | None = None
    """The texts that are put before each request and before each tool, in that order. By default, the encoder's own."""
    encoder_base_url: str | None = None
    """The address of the embeddings endpoint.

    By default, the chat model's if that uses OpenAI's key, or else OpenAI's.
    """
    encoder_api_key: SecretStr | None = None
    """The key of the embeddings endpoint. The chat model's key is never sent to `encoder_base_url`."""
    require_encoder: bool = False
    """Whether an encoder that cannot be used raises `ConfigError`.

    Otherwise routing logs a warning and falls back to keywords, which cannot match across languages.
    """
    cache_dir: Path | None = None
    """Where the converted encoder and the tools' embeddings are stored. By default, in the user's cache folder."""
    hints: Path | None = None
    """The path of the file of routing hints that `reach enrich` writes. Making a `Reach` fails if it is missing."""
    directory: bool = True
    """Whether the model is shown the directory, which is a compact list of all the tools that it may use."""
    router_top_k: _Count = 5
    """The most tools selected for a request. Prerequisites, core tools and built-in tools do not count."""
    router_cutoff: Annotated[float, Field(ge=0, le=1)] | None = None
    """The confidence, from 0 to 1, below which a request gets no routed tools. If unset, only small talk gets none."""
    learning: Annotated[Literal["off", "misses", "all"], BeforeValidator(_as_learning_mode)] = "misses"
    """Which successful calls routing learns from. The requests that it learns are stored as text in the state.

    `misses` learns from calls to tools that routing had not shown, and `all` from other calls too. `off` learns
    nothing, and ignores what was learned before.
    """
    context_budget_tokens: _Count = 3000
    """The limit for all tool definitions in one request, in tokens.

    The budget shrinks as the context window fills. Core tools are shown even if they exceed it.
    """
    token_counter: ImportString[Callable[[str], int]] | None = None
    """A function that counts the tokens in a text, or its name as `module:function`. By default, an estimate."""

    strict_schema: bool = False
    """Whether to turn off the conversion of arguments, such as `"14"` to `14`."""
    forbid_unexpected_fields: bool = False
    """Whether to reject every call that has an unknown field. Otherwise a read-only tool may run without that field."""
    repeat_window: _SecondsOrZero = 30.0
    """The period in which repeated calls are counted outside a conversation, in seconds. 0 allows repeats."""
    approval_expiry: _Seconds = 86_400.0
    """How long a call may wait for approval, in seconds. After that it is refused."""

    default_timeout: _Seconds = 5.0
    """The timeout for each attempt of a tool that has no `timeout` of its own, in seconds.

    Unless you set this, tools from MCP, OpenAPI and other frameworks get 60 seconds. A call with side effects that
    times out ends as `unknown`, unless its tool is idempotent.
    """
    max_timeout: _Seconds = 3600.0
    """How long an attempt may take in all while its MCP server reports progress or waits for the user, in seconds."""
    max_retries: Annotated[int, Field(ge=0)] = 1
    """The most attempts after the first. A tool with side effects is retried only if it is idempotent."""
    retry_delay: _SecondsOrZero = 0.2
    """The wait before the first retry, in seconds. Each wait varies at random by up to 25%."""
    retry_backoff: _SecondsOrZero = 1.0
    """The factor that multiplies the wait after each retry."""
    breaker_failures: _Count = 5
    """How many transient failures in a row open a tool's circuit breaker."""
    breaker_cooldown: _SecondsOrZero = 30.0
    """How long an open circuit breaker waits before it allows a trial call, in seconds."""
    max_output_tokens: _Count = 2000
    """The size of one page of a tool's result, in tokens. The model reads further pages with `read_result`.

    Unless you set this, the MCP gateway has pages of 20,000 tokens, and in direct mode none.
    """
    code_mode: bool = False
    """Whether the model is offered `run_code`, to call tools from a Python program. It needs the extra `code`."""
    job_timeout: _Seconds = 3600.0
    """The timeout for each attempt of a background job whose tool has no `timeout` of its own, in seconds."""
    max_jobs: _Count = 8
    """How many background jobs run at once in one `Reach` or worker."""
    worker_timeout: _Seconds = 10.0
    """How long a worker may send no heartbeat before its jobs go to another worker, in seconds."""

    overrides: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Options for tools, keyed by the name of an MCP server or an API, by a pattern, or by a tool's name.

    A tool's name wins over a pattern, a later pattern over an earlier one, and all of them over a server's name. A rule
    that lowers a risk from `high` lets those tools run without approval.
    """
    server_wait: _SecondsOrZero = 5.0
    """How long loading waits for the next MCP server to start, in seconds.

    The first server gets three times as long. A slower server's tools are added when it is ready.
    """
    elicitation: bool | None = None
    """Whether MCP servers are told that they may ask the user questions, which only the gateway can pass on.

    By default, this is true for `reach mcp` and `reach serve`, and false elsewhere.
    """
    direct: bool = False
    """Whether the MCP gateway lists every permitted tool as it is, instead of a few tools that search for the rest."""
    max_sessions: _Count = 20
    """How many users may have a session of one MCP server at once, in each process of `reach serve` or `create_app`."""
    session_idle_timeout: _Seconds = 900.0
    """How long a user's session of an MCP server may go unused before it is stopped, in seconds."""

    event_days: _Seconds = 30.0
    """How long events are kept, in days."""
    max_events: Annotated[int, Field(ge=0)] = 2_000_000
    """How many events are kept. 0 keeps none, but callbacks still get them."""
    keep_text: bool = True
    """Whether events contain requests, arguments, results and replies.

    If this is false, routing learns nothing from traffic. The state still stores an `Agent`'s history, long results,
    and the arguments and results of calls with side effects.
    """

    webhooks: dict[str, WebhookSetting] = Field(default_factory=dict)
    """The receivers that are told when an approval waits, a job has ended or an outcome is unknown, by name.

    Each has a `url`, and a `secret` of at least 24 bytes in base64. Set them in every process that shares the state.
    """
    console_url: _HttpUrl | None = None
    """The address at which people reach the console, such as `https://example.com/console`.

    Webhooks and the links that connect an account lead there, and the address that MCP clients are given is beside it.
    """

    state: _PathOrText | None = Field(None, repr=False)  # a URL may hold a password
    """Where conversations, approvals, jobs and events are stored: a SQLite file's path, or a `postgresql://` URL.

    By default the state is in memory, and is lost on `close()`. The command line defaults to `.reach/state.db`.
    """
    credentials_key: Annotated[SecretStr, Field(min_length=32)] | None = None
    """The secret, of 32 characters or more, with which OAuth tokens for MCP servers are encrypted in the state.

    By default one is generated, and kept in the system's keyring. A PostgreSQL state needs this setting.
    """
    token: SecretStr | None = None
    """The owner's access token for `reach serve` and `create_app`. By default, `reach serve` generates one."""
    request_rate: str = "1000/s"
    """The rate limit for each access token, or each user of `create_app`. Each replica counts separately."""
    tokens: dict[str, _TokenSetting] = Field(default_factory=dict)
    """Further access tokens for `reach serve` and `create_app`, by name.

    Each has a `token` of at least 16 characters, and may have `scopes`, a `tenant`, and a `user`, which defaults to
    the name.
    """
    oidc: OidcSetting | None = None
    """The OpenID Connect provider whose access tokens `reach serve` and `create_app` accept beside `tokens`.

    It needs an `issuer` and an `audience`. Further keys say which claims hold the user, the tenant and the scopes.
    """

    def __init__(self, **settings: Any) -> None:
        _refuse_unknown(settings, "ReachConfig")
        _refuse_unknown_variables()
        try:
            super().__init__(**settings)
        except SettingsError as error:
            raise ConfigError(f"Bad setting: {error}. A variable gives a list or a table as JSON.") from None
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise ConfigError(f"Bad setting. {problems}.") from None
        for path in (self.state, self.cache_dir, self.hints):
            expand_home(path or "")  # so that it fails here with its reason, and not where it is first used

    @model_validator(mode="before")
    @classmethod
    def _default_to_provider_window(cls, settings: dict[str, Any]) -> dict[str, Any]:
        window = find_provider(str(settings.get("model", "")), None)[0].context_window
        return {"context_window": window} | settings if window else settings

    @classmethod
    @override
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        in_file = _without_cli_keys(read_config_file())
        return init_settings, env_settings, InitSettingsSource(settings_cls, in_file)


def secrets_of(config: ReachConfig) -> frozenset[str]:
    """Return the keys and tokens in the settings and the environment, so that events can mask them."""
    secrets = [config.api_key, config.encoder_api_key, config.token, *(each.token for each in config.tokens.values())]
    secrets += [config.credentials_key, config.oidc.client_secret if config.oidc else None]
    keys = [os.environ.get(name, "") for provider in PROVIDERS.values() for name in provider.keys]
    keys += [each.secret.get_secret_value().removeprefix(_SECRET_PREFIX) for each in config.webhooks.values()]
    return frozenset(map(str.strip, [*keys, *(secret.get_secret_value() for secret in secrets if secret)])) - {""}


def find_config_file() -> Path | None:
    """Return the file that `REACH_CONFIG` names, or else `reach.toml` if the working directory has one."""
    if named := os.environ.get("REACH_CONFIG"):
        return expand_home(named).absolute()
    return Path(CONFIG_FILE).absolute() if Path(CONFIG_FILE).is_file() else None


def read_config_file() -> dict[str, Any]:
    """Return the settings in the configuration file, with relative paths resolved. Raises `ConfigError`."""
    path = find_config_file()
    if path is None:
        return {}
    try:
        written = tomllib.loads(text := path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"Cannot read {path}: {error}.{pasting_hint(text)}") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    settings = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise ConfigError(f"{path} has one setting twice, spelt in two ways.")
    _refuse_unknown(_without_cli_keys(settings), str(path))
    return _resolve_paths(settings, path)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Return a path with a leading `~` replaced by the home folder. Raises `ConfigError` if there is none."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(f"There is no home folder for the ~ in {path}. Write the whole path, or set HOME.") from None


def is_url(place: str) -> bool:
    """Whether this is an HTTP or HTTPS URL."""
    return place.lower().startswith(("http://", "https://"))


def _without_cli_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop `tools` and `apis`, which only the command line reads."""
    return {key: value for key, value in settings.items() if key not in ("tools", "apis")}


def _resolve_paths(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    def resolve(path: str) -> str:
        return path if is_url(path) else str(file.parent / expand_home(path))

    tools = settings.get("tools", [])
    tools = [tools] if isinstance(tools, str) else tools
    if not isinstance(tools, list) or not all(isinstance(path, str) for path in tools):
        raise ConfigError(f'In {file}, tools must be a list of paths, such as tools = ["tools.py"].')
    settings["tools"] = [resolve(path) for path in tools]
    apis = settings.get("apis", {})
    for api in apis.values() if isinstance(apis, dict) else [None]:
        if not isinstance(api, dict) or not isinstance(api.get("document"), str):
            raise ConfigError(f'In {file}, each API needs a heading [apis.NAME] with document = "FILE or URL".')
        api["document"] = resolve(api["document"])
    for key in ("state", "cache_dir", "hints"):
        if isinstance(value := settings.get(key), str) and "://" not in value and value != ":memory:":
            settings[key] = resolve(value)
    if isinstance(encoder := settings.get("encoder"), str) and os.path.isdir(resolve(encoder)):
        settings["encoder"] = resolve(encoder)
    return settings


def _refuse_unknown(settings: Mapping[str, object], place: str) -> None:
    for name, value in settings.items():
        if name not in ReachConfig.model_fields:
            hint = did_you_mean(name, ReachConfig.model_fields)
            if isinstance(value, dict) and not hint:
                hint = f" Settings stand at the top level, with no [{name}] heading."
            raise ConfigError(f"Unknown setting {name!r} in {place}.{hint}")


def _refuse_unknown_variables() -> None:
    known = {_PREFIX + name.upper() for name in ReachConfig.model_fields} | _NOT_SETTINGS
    for variable in os.environ:
        if variable.startswith(_PREFIX) and variable.upper() not in known:
            raise ConfigError(f"Unknown setting {variable} in the environment.{did_you_mean(variable, known)}")
