"""Keeping the secrets in a recipe, and the samples in a message, out of what is posted."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.redaction import (
    LEFT_OUT,
    URL,
    WORDS,
    home_folder,
    is_secret,
    is_secret_name,
    known_secrets,
    without_home,
    without_secrets,
)

# Where a user's code takes options. Other keys are ours, or name classes, layers and tensors.
_USERS_OPTIONS = re.compile(
    r"metrics\.\d+\.|data(\.calibration\.data)?\.(dataset|pre_process|dataloader|post_process)\."
    r"|passes\.\d+\.(?!(export|optimize|quantize|fix_shapes\.(axes|inputs))\.)."
)
_SHORTEST_SECRET, _SHORTEST_QUERY = 6, 16


def _rewritten(recipe: Any, change: Callable[[Any, str, bool], Any], anywhere: bool = False) -> Any:
    """Apply ``change`` to each key and plain value of a recipe.

    It also gets the value's place, and whether the value is named as a secret.
    """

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
        is_hidden = could_be and any(is_secret(name, str(value)) for name in names)
        return change(value, place.removesuffix("."), is_hidden)

    return walk(recipe, "", ())


def clean_recipe(recipe: Any, clean_text: Callable[[str], str] | None = None) -> Any:
    """Remove the secrets from a recipe, or from some of its sections.

    Without ``clean_text`` the recipe stays fit to run, once its secrets are put back.
    """

    def change(value: Any, place: str, is_hidden: bool) -> Any:
        if is_hidden or not isinstance(value, str):
            return LEFT_OUT if is_hidden else value
        # These are regular expressions, which may not compile once they are changed.
        if place.startswith("weights.key_map"):
            return value
        return clean_text(value) if clean_text else without_home(without_secrets(value))

    return _rewritten(recipe, change)


def note_secrets(recipe: Mapping[str, Any], where: str, anywhere: bool = False) -> None:
    """Remember a recipe's secrets, so that messages can hide them. Refuse any that was redacted.

    ``anywhere`` is for a recipe of another form than ours, whose options may be in any place.
    """
    missing = []

    def note(value: Any, place: str, is_hidden: bool) -> Any:
        if isinstance(value, str) and LEFT_OUT in value:
            missing.append(place)
        elif isinstance(value, str):
            secrets = (value if is_hidden else "", *_url_secrets(value))
            known_secrets.update(filter(_stands_out, secrets))
        return value

    _rewritten(recipe, note, anywhere)
    if missing:
        raise PipelineError(
            f"{where}: a secret was left out of {listing(missing)}. Put it in the place of "
            f"{LEFT_OUT}, or give the whole value with --set."
        )


def _stands_out(secret: str) -> bool:
    """Tell whether a secret is safe to hide everywhere. A plain word may also name a column."""
    return "@" in secret[1:] or (
        len(secret) >= _SHORTEST_SECRET and not re.fullmatch(WORDS, secret)
    )


def _url_secrets(value: str) -> Iterator[str]:
    if url := URL.search(value):
        password = (url["user"] or "").partition(":")[2]
        query = value[url.end("place") + 1 :] if url["query"] else ""
        pairs = (part.partition("=") for part in query.split("&"))
        signed = [v for k, _, v in pairs if is_secret_name(k) or "signature" in k.lower()]
        # urllib takes a password for a port, and repeats it with the host.
        for secret in (
            password,
            f"{password}@",
            *signed,
            query if len(query) >= _SHORTEST_QUERY else "",
        ):
            yield from (secret, unquote(secret))


def with_home(options: Any) -> Any:
    """Expand ``~/`` in the options of a user's hook or pass, which undoes ``without_home``."""
    if type(options) is dict:
        return {key: with_home(item) for key, item in options.items()}
    if type(options) is list:
        return [with_home(item) for item in options]
    is_path = isinstance(options, str) and options.startswith("~/") and options != "~/"
    return f"{home_folder()}{options[1:]}" if is_path else options


def without_quoted_texts(message: str) -> str:
    """Leave out the quoted texts that could be samples. Names of fields and files stay."""

    def shown(quoted: re.Match[str]) -> str:
        return quoted[0] if re.fullmatch("[!-~]*", quoted[0]) else "'…'"

    # A list holds a sample's words, and a caption follows a sample's number.
    message = re.sub(r"""\[['"].*?(\]|$)""", "[…]", message)
    message = re.sub(r"""((?:sample|row|batch) \d+, )(['"])[!-~]*?\2""", r"\1'…'", message)
    # A message cuts a long text short, and with it the closing quote.
    return re.sub(r"""(?m)(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)""", shown, message)
