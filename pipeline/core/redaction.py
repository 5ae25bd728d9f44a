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
# As often a column or a piece of a vocabulary, so the value decides.
_DOUBTFUL_NAME = re.compile(
    r"(?!(.*_)?(api|access|o?auth|hf|hub|secret|private|bearer|refresh|license|signing|encryption"
    r"|password|credentials?)s?(_|key|token))(.+_token|(.+_)?key)(_id|_value|_?\d+)?"
)
_WORDS = r"[a-z]{1,15}([_. -][a-z]{1,15}){0,3}"
_PLAIN_VALUE = re.compile(rf"[A-Z]?{_WORDS}_?\d{{0,2}}|[<\[].{{1,20}}[>\]]|\d{{1,6}}|.{{1,5}}")
# Where a user's code takes options. Other keys are ours, or name classes, layers and tensors.
_USERS_OPTIONS = re.compile(
    r"metrics\.\d+\.|data(\.calibration\.data)?\.(dataset|pre_process|dataloader|post_process)\."
    r"|passes\.\d+\.(?!(export|optimize|quantize|fix_shapes\.(axes|inputs))\.)."
)
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])((hf|api_org|npm|gh[pousr])_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(glpat|xox[abeprs])-[\w-]{10,}|([rs]k_live_|[rs]k_test_|ya29\.)[\w-]{20,}"
    r"|(sk|pypi)-(?=[\w-]{0,200}[A-Za-z0-9]{20})[\w-]+"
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
    return without_home(clean_but_for_home(text), any_home)


def clean_but_for_home(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _without_secrets(text))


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
    is_secret = found[1] != "key" and found[3] != "VALUE" and _is_secret(found[1], found[3])
    return f"{found[1]}={found[2]}{LEFT_OUT}" if is_secret else found[0]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def _is_secret_name(name: str) -> bool:
    words = _snake_case(name)
    return bool(_SECRET_NAME.fullmatch(words)) and not _INNOCENT_NAME.fullmatch(words)


def _is_secret(name: str, value: str) -> bool:
    return _is_secret_name(name) and not (
        _DOUBTFUL_NAME.fullmatch(_snake_case(name)) and _PLAIN_VALUE.fullmatch(value)
    )


def _rewritten(recipe: Any, change: Callable[[Any, str, bool], Any], anywhere: bool = False) -> Any:
    """Each key and plain value of a recipe, given its place and whether it is named as a secret."""

    def walk(value: Any, place: str, names: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            are_options = anywhere or _USERS_OPTIONS.match(place)
            return {
                change(key, place, False): walk(
                    item, f"{place}{key}.", (*names, str(key)) if are_options else names
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [walk(item, f"{place}{i}.", names) for i, item in enumerate(value)]
        # A switch or a small number is no secret, whatever its name.
        could_be = (isinstance(value, str) and value != "") or (type(value) is int and value > 999)
        is_secret = could_be and any(_is_secret(name, str(value)) for name in names)
        return change(value, place.removesuffix("."), is_secret)

    return walk(recipe, "", ())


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


def note_secrets(recipe: Mapping[str, Any], where: str, anywhere: bool = False) -> None:
    """So that they are known where a message repeats them. Refuses any that were left out.

    ``anywhere`` is for a recipe of another form than ours, whose options may be in any place.
    """
    missing = []

    def note(value: Any, place: str, is_secret: bool) -> Any:
        if isinstance(value, str) and LEFT_OUT in value:
            missing.append(place)
        elif isinstance(value, str):
            secrets = (value if is_secret else "", *_url_secrets(value))
            _known_secrets.update(filter(_stands_out, secrets))
        return value

    _rewritten(recipe, note, anywhere)
    if missing:
        raise PipelineError(
            f"{where}: a secret was left out of {listing(missing)}. Put it in the place of "
            f"{LEFT_OUT}, or give the whole value with --set."
        )


def _stands_out(secret: str) -> bool:
    """A plain word may also be the name of a stage or a column, in this run or a later one."""
    return "@" in secret[1:] or (
        len(secret) >= _SHORTEST_SECRET and not re.fullmatch(_WORDS, secret)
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
    is_path = isinstance(options, str) and options.startswith("~/") and options != "~/"
    return f"{_home()}{options[1:]}" if is_path else options


def without_quoted_texts(message: str) -> str:
    """Leave out the quoted texts that could be samples. Names of fields and files stay."""

    def shown(quoted: re.Match[str]) -> str:
        return quoted[0] if re.fullmatch("[!-~]*", quoted[0]) else "'…'"

    # A list holds a sample's words, and a caption follows a sample's number.
    message = re.sub(r"""\[['"].*?(\]|$)""", "[…]", message)
    message = re.sub(r"""((?:sample|row|batch) \d+, )(['"])[!-~]*?\2""", r"\1'…'", message)
    # A message cuts a long text short, and with it the closing quote.
    return re.sub(r"""(?m)(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)""", shown, message)
