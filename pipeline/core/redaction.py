"""Making what we print and write fit to post: no secret, home path or terminal escape.

Every function here leaves its own result unchanged, so old and new reports can be compared.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote

from pipeline.core.errors import PipelineError, listing

LEFT_OUT = "REDACTED_VALUE"

_SECRET_NAME = re.compile(
    r"(.*_)?((access|api|auth|hf|private|secret)?(token|key)(_id|_value|_?\d+)?"
    r"|(access|api)_(key|token)s|bearer|cookies?|creds|pwd|pat|sas|sig|jwt|webhook(_url)?"
    r"|([a-z]*(secret|credential|password|passwd|passphrase)s?|o?auth|authori[sz]ation)(_.*|\d+)?)"
)
_INNOCENT_NAME = re.compile(
    r"(.*_)?((mask|pad|padding|cls|class|sep|bos|eos|unk|start|end|stop|special|image|per|max|min"
    r"|first|last)_token(_id)?|token_id|(label|text|image|input|output|target|sort|data|mask|cache"
    r"|column|feature|id|model|state|dict|group|primary|split|metric)_key|file|path|dir|env|name|type)"
)
# What an option named `key` or `..._key` holds as often: a column, which a report may mention.
_PLAIN_KEY = re.compile(r"(?!.*(api|access|secret))\S*key [a-z_.]+\d{0,2}[a-z_.]*")
# A recipe's mappings whose keys are the names of classes, layers, tensors or metrics.
_NAMES_AS_KEYS = re.compile(
    r"(data(\.calibration\.data)?\.label_map|weights\.key_map|goals\.limits|outputs|passes"
    r"\.\d+(\.quantize\.activations|\.fix_shapes\.(axes|inputs))?)\."
)
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])((hf|api_org|npm|gh[pousr])_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(glpat|xox[abeprs])-[\w-]{10,}|(sk-|pypi-|[rs]k_live_|[rs]k_test_|ya29\.)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=[Bb]earer )(?=[\w.~+/=-]*[\d_])[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(-----END [A-Z ]*-----)?)"
)
_URL = re.compile(
    r"(?<=\w)://(?P<user>[^\s/?#\"]*(?=@)|[^\s/:@\"]+:(?!\d+[/?#])[^\s\"@]*(?=@))?"
    r"(?P<place>[^\s?#\"'<>]*)(?P<query>[?#][^\s\"<>]*[^\s\"'<>.,:;)\]}])?"
)
_ASSIGNMENT = re.compile(r"\b([A-Za-z][\w-]{0,60})=([\"']?)([^\s\"'&;,()]+)")
_ANY_HOME = r"(?:/home/|/Users/|[A-Z]:\\+Users\\+)[^\s/\\\"']+(?=[/\\])|/root(?=/)"
_CONTROL = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SHORTEST_SECRET, _SHORTEST_QUERY = 6, 16

_known_secrets: set[str] = set()


def clean(text: str, any_home: bool = False) -> str:
    visible = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _without_secrets(text))
    return without_home(visible, any_home)


@contextmanager
def clean_errors() -> Iterator[None]:
    """For a program that calls us, and prints or logs the message itself."""
    try:
        yield
    except PipelineError as error:
        error.args = (clean(str(error)),)
        raise


def without_home(text: str, any_home: bool = False) -> str:
    """``any_home`` takes in the usual places of other people's, for what they wrote."""
    return _homes(_home(), any_home).sub("~", text)


def _home() -> str:
    return os.path.expanduser("~")  # noqa: PTH111


@cache
def _homes(home: str, any_home: bool) -> re.Pattern[str]:
    paths = {home, os.path.realpath(home)} - {"/"} if home != "~" else set()
    spellings = sorted({*paths, *(json.dumps(path)[1:-1] for path in paths)}, key=len, reverse=True)
    own = [rf"{re.escape(path)}(?![\w-]|\.\w)" for path in spellings]
    return re.compile(rf"(?<![\w.~-])(?:{'|'.join([*own, _ANY_HOME if any_home else '(?!)'])})")


def _without_secrets(text: str) -> str:
    for secret in sorted(filter(text.__contains__, _known_secrets.copy()), key=len, reverse=True):
        text = text.replace(secret, LEFT_OUT + "@" * secret.endswith("@"))
    text = _TOKEN.sub(LEFT_OUT, _URL.sub(_bare_url, text))
    return _ASSIGNMENT.sub(_bare_assignment, text)


def _bare_url(url: re.Match[str]) -> str:
    query = url["query"] and url["query"][0] + LEFT_OUT
    return f"://{LEFT_OUT if url['user'] else ''}{url['place']}{query or ''}"


def _bare_assignment(found: re.Match[str]) -> str:
    """As in a connection string or an object's repr. In code, ``key=`` is for sorting."""
    # Our own usage lines say KEY=VALUE.
    is_secret = found[1] != "key" and found[3] != "VALUE" and _is_secret_name(found[1])
    return f"{found[1]}={found[2]}{LEFT_OUT}" if is_secret else found[0]


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return bool(_SECRET_NAME.fullmatch(words)) and not _INNOCENT_NAME.fullmatch(words)


def _rewritten(
    value: Any, change: Callable[[Any, str, bool], Any], place: str = "", is_secret: bool = False
) -> Any:
    """Each key and plain value of a recipe, given its place and whether it is named as a secret."""
    if isinstance(value, Mapping):
        names_options = not _NAMES_AS_KEYS.fullmatch(place)
        return {
            change(key, place, False): _rewritten(
                item,
                change,
                f"{place}{key}.",
                is_secret or (names_options and _is_secret_name(str(key))),
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = (_rewritten(v, change, f"{place}{i}.", is_secret) for i, v in enumerate(value))
        return list(items)
    # A switch or a small number is no secret, whatever its name.
    could_be = (isinstance(value, str) and value != "") or (type(value) is int and value > 999)
    return change(value, place.removesuffix("."), is_secret and could_be)


def clean_recipe(recipe: Any, clean_text: Callable[[str], str] | None = None) -> Any:
    """Of a recipe or some of its sections. By default it stays fit to run, but for its secrets."""

    def change(value: Any, place: str, is_secret: bool) -> Any:
        if is_secret or not isinstance(value, str):
            return LEFT_OUT if is_secret else value
        # These are regular expressions, which may not compile once they are changed.
        if place.startswith("weights.key_map"):
            return value
        return clean_text(value) if clean_text else without_home(_without_secrets(value))

    return _rewritten(recipe, change)


def note_secrets(recipe: Mapping[str, Any], where: str) -> None:
    """So that they are known where a message repeats them. Refuses any that were left out."""
    missing = []

    def note(value: Any, place: str, is_secret: bool) -> Any:
        if isinstance(value, str) and LEFT_OUT in value:
            missing.append(place)
        elif isinstance(value, str):
            is_whole = is_secret and not _PLAIN_KEY.fullmatch(f"{place} {value}")
            secrets = (value if is_whole else "", *_url_secrets(value))
            _known_secrets.update(s for s in secrets if len(s) >= _SHORTEST_SECRET or "@" in s[1:])
        return value

    _rewritten(recipe, note)
    if missing:
        raise PipelineError(
            f"{where}: a secret was left out of {listing(missing)}. Put it in the place of "
            f"{LEFT_OUT}, or give the whole value with --set."
        )


def _url_secrets(value: str) -> Iterator[str]:
    if url := _URL.search(value):
        password = (url["user"] or "").partition(":")[2]
        query = value[url.end("place") + 1 :] if url["query"] else ""
        pairs = (part.partition("=") for part in query.split("&"))
        signed = [v for k, _, v in pairs if _is_secret_name(k) or "signature" in k.lower()]
        # urllib takes a password for a port, and repeats it with the host.
        for secret in (
            password,
            f"{password}@",
            *signed,
            query if len(query) >= _SHORTEST_QUERY else "",
        ):
            yield from (secret, unquote(secret))


def with_home(options: Any) -> Any:
    """Undoes ``without_home`` for the options of a user's hook or pass."""
    if type(options) is dict:
        return {key: with_home(item) for key, item in options.items()}
    if type(options) is list:
        return [with_home(item) for item in options]
    is_path = isinstance(options, str) and options.startswith("~/")
    return f"{_home()}{options[1:]}" if is_path else options
