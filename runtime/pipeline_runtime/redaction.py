"""Making what we print and write fit to post: no secret, home path or terminal escape.

Every function here leaves its own result unchanged, so old and new reports can be compared.
"""

import json
import os
import re
from functools import cache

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
# These names often belong to a column or a piece of a vocabulary, so the value decides.
_DOUBTFUL_NAME = re.compile(
    r"(?!(.*_)?(api|access|o?auth|hf|hub|secret|private|bearer|refresh|license|signing|encryption"
    r"|password|credentials?)s?(_|key|token))(.+_token|(.+_)?key)(_id|_value|_?\d+)?"
)
WORDS = r"[a-z]{1,15}([_. -][a-z]{1,15}){0,3}"
_PLAIN_VALUE = re.compile(rf"[A-Z]?{WORDS}_?\d{{0,2}}|[<\[].{{1,20}}[>\]]|\d{{1,6}}|.{{1,5}}")
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])((hf|api_org|npm|gh[pousr])_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(glpat|xox[abeprs])-[\w-]{10,}|([rs]k_live_|[rs]k_test_|ya29\.)[\w-]{20,}"
    r"|(sk|pypi)-(?=[\w-]{0,200}[A-Za-z0-9]{20})[\w-]+"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=[Bb]earer )(?=[\w.~+/=-]*[\d_])[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(-----END [A-Z ]*-----)?)"
)
URL = re.compile(
    r"(?<=\w)://(?P<user>[^\s/?#\"]*(?=@)|[^\s/:@\"]+:(?!\d+[/?#])[^\s\"@]*(?=@))?"
    r"(?P<place>[^\s?#\"'<>]*)(?P<query>[?#][^\s\"<>]*[^\s\"'<>.,:;)\]}])?"
)
_ASSIGNMENT = re.compile(r"\b([A-Za-z][\w-]{0,60})=([\"']?)([^\s\"'&;,()]+)")
_ANY_HOME = r"(?:/home/|/Users/|[A-Z]:\\+Users\\+)[^\s/\\\"']+(?=[/\\])|/root(?=/)"
_CONTROL = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

known_secrets: set[str] = set()


def clean(text: str, any_home: bool = False) -> str:
    return without_home(clean_but_for_home(text), any_home)


def clean_but_for_home(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], without_secrets(text))


def without_home(text: str, any_home: bool = False) -> str:
    """Replace the home folder by ``~``. With ``any_home``, replace other people's too."""
    return _homes(home_folder(), any_home).sub("~", text)


def home_folder() -> str:
    return os.path.expanduser("~")  # noqa: PTH111


@cache
def _homes(home: str, any_home: bool) -> re.Pattern[str]:
    paths = {home, os.path.realpath(home)} - {"/"} if home != "~" else set()
    spellings = sorted({*paths, *(json.dumps(path)[1:-1] for path in paths)}, key=len, reverse=True)
    own = [rf"{re.escape(path)}(?![\w-]|\.\w)" for path in spellings]
    return re.compile(rf"(?<![\w.~-])(?:{'|'.join([*own, _ANY_HOME if any_home else '(?!)'])})")


def without_secrets(text: str) -> str:
    for secret in sorted(filter(text.__contains__, known_secrets.copy()), key=len, reverse=True):
        text = text.replace(secret, LEFT_OUT + "@" * secret.endswith("@"))
    text = _TOKEN.sub(LEFT_OUT, URL.sub(_bare_url, text))
    return _ASSIGNMENT.sub(_bare_assignment, text)


def _bare_url(url: re.Match[str]) -> str:
    query = url["query"] and url["query"][0] + LEFT_OUT
    return f"://{LEFT_OUT if url['user'] else ''}{url['place']}{query or ''}"


def _bare_assignment(found: re.Match[str]) -> str:
    """Hide the secret in a ``name=value``, as in a connection string or an object's repr.

    A plain ``key=`` is left alone, since code uses it for sorting.
    """
    # Our own usage lines say KEY=VALUE.
    is_hidden = found[1] != "key" and found[3] != "VALUE" and is_secret(found[1], found[3])
    return f"{found[1]}={found[2]}{LEFT_OUT}" if is_hidden else found[0]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def is_secret_name(name: str) -> bool:
    words = _snake_case(name)
    return bool(_SECRET_NAME.fullmatch(words)) and not _INNOCENT_NAME.fullmatch(words)


def is_secret(name: str, value: str) -> bool:
    return is_secret_name(name) and not (
        _DOUBTFUL_NAME.fullmatch(_snake_case(name)) and _PLAIN_VALUE.fullmatch(value)
    )
