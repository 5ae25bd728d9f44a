"""``systems`` and ``target``: the providers."""

from pipeline.compat.translate.section import Section
from pipeline.targets import TARGETS
from pipeline.targets.base import DEFAULT_TARGET
from pipeline_runtime.errors import suggestion

_BY_NAME = {t.execution_provider.lower(): name for name, t in TARGETS.built_in.items() if t.is_gpu}
_BY_NAME["cpuexecutionprovider"] = DEFAULT_TARGET
_BY_DEVICE = {"cpu": "CPUExecutionProvider", "gpu": "CUDAExecutionProvider"}


def named(top: Section, key: str, table: str) -> Section:
    """Return the section that ``key`` holds, or the entry of ``table`` that it names."""
    entries, value = top.inner(table).rest(), top.take(key, str | dict)
    if entries and value is None:
        top.draft.notes.append(f"{table}: none is used, as the recipe names no {key}.")
    if not isinstance(value, str):
        return Section(value, key, top.draft, nested="config")
    if value not in entries:
        raise top.refusal(key, f"{table} has no {value!r}. {suggestion(value, entries)}")
    return Section(entries[value], f"{table}.{value}", top.draft, nested="config")


def translate_target(top: Section) -> None:
    draft, system = top.draft, named(top, "target", "systems")
    top.idle("host")
    replaced = f"The model is built for {draft.provider}"
    kind = system.take("type", str, "LocalSystem")
    accelerators = system.items("accelerators")
    if kind.lower() != "localsystem":
        system.leave_out("type", f"a {kind} system", "The recipe runs in this process")
        system.rest()
    system.idle("hf_token")
    system.finish()
    providers = []
    for accelerator in accelerators:
        device = accelerator.take("device", str, "cpu").lower()
        names = accelerator.take("execution_providers", list)
        accelerator.idle("memory")
        accelerator.finish()
        for name in map(str, names or [_BY_DEVICE.get(device, device)]):
            if (provider := _BY_NAME.get(name.lower())) is None:
                accelerator.leave_out("execution_providers" if names else "device", name, replaced)
            elif draft.provider not in (None, provider):
                draft.notes.append(f"{replaced}, not for the recipe's {name}.")
            elif provider not in providers:
                providers.append(provider)
    if chosen := [draft.provider] if draft.provider else providers:
        draft.recipe["providers"] = chosen
