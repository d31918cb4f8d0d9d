"""Tests each part of an installation the way the pipeline would use it. Each part's error says how to fix it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from modelyard.backends.interfaces import WorkRequest
from modelyard.backends.worker.measure import Measurement
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.hardware import has_avx512
from modelyard.core.home import Home
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT
from modelyard.installation.endpoints import live_label
from modelyard.installation.settings import load_settings
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING
from modelyard.stages.workers import NO_RUN, follow

_LOW_DISK_BYTES = 2e9


@dataclass(frozen=True)
class Finding:
    part: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    """What was found; for a warning or a failure, also the fix."""


class ConcernError(Exception):
    """The part works, but the user should look at it."""


Check = Callable[[Yard], str]
"""A check returns what it found, or raises."""


def examine(home: Home, more: dict[str, Check]) -> Iterator[Finding]:
    """Run every check. All need the settings, the home and the registry, so stop if one of those fails."""
    for part, first in (("settings", _settings), ("home", _home), ("registry", _registry)):
        yield (finding := _try(part, partial(first, home)))
        if finding.verdict == "failed":
            return
    yard = Yard(home)
    checks: dict[str, Check] = {"store": _store}
    for name in dict.fromkeys(["local", *yard.settings.compute.profiles]):
        checks[f"compute {name}"] = partial(_compute, profile=name)
    for name in dict.fromkeys(["local", *yard.settings.serving.profiles]):
        checks[f"serving {name}"] = partial(_serving, profile=name)
    for part, check in (checks | more).items():
        yield _try(part, partial(check, yard))


def _try(part: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(part, "ok", check())
    except ConcernError as concern:
        return Finding(part, "warning", str(concern))
    except ModuleNotFoundError as error:
        return Finding(part, "failed", f"{error.name} is missing. Run `pip install 'modelyard[cluster]'`.")
    except OSError as error:
        fix = "Check that the path exists, may be written and has room." if error.filename else ""
        return Finding(part, "failed", f"{describe(error)}. {fix}".strip())
    except Exception as error:
        return Finding(part, "failed", describe(error))


def _settings(home: Home) -> str:
    settings = load_settings(home)
    for name, block in (("compute", settings.compute), ("serving", settings.serving)):
        try:
            block.profile(block.default)
        except InputError as error:
            raise InputError(f"{home.settings_file}: {name}.default: {error}") from None
    for judge in filter(None, (settings.judge, settings.classifier.judge)):
        if judge.api_key_variable and not os.environ.get(judge.api_key_variable):
            raise ConcernError(f"{judge.api_key_variable} is not set, so the judge has no key. Export it.")
    if home.settings_file.exists():
        return str(home.settings_file)
    return f"the defaults; `modelyard init` writes {home.settings_file}"


def _home(home: Home) -> str:
    free = shutil.disk_usage(home.folder()).free
    found = f"{home.root}, with {free / 1e9:,.1f} GB free"
    if free < _LOW_DISK_BYTES:
        raise ConcernError(f"{found}. Run `modelyard gc`, or set MODELYARD_HOME to a larger disk.")
    return found


def _registry(home: Home) -> str:
    yard = Yard(home)
    with yard.leases.hold(_new_key()):  # taking a lease writes and reads
        return f"{'PostgreSQL' if yard.settings.registry.url else 'SQLite'}, written and read"


def _store(yard: Yard) -> str:
    key = _new_key()
    yard.store.claim(yard.id)
    with scratch_space(yard) as scratch:
        yard.holds.add(key, scratch.holder)
        folder = scratch.new_folder()
        (folder / "probe").write_text(key)
        manifest = yard.store.publish(key, folder, {})
        try:
            is_whole = yard.store.read(manifest, "probe") == key.encode()
        finally:
            yard.store.erase(key, yard.store.withdraw(key))
    if not is_whole:
        raise ModelyardError("A file came back changed. Check the disk, or any proxy in front of the bucket.")
    return f"{yard.settings.store.url or 'a folder in the home'}: a file was written, read and deleted"


def _compute(yard: Yard, profile: str) -> str:
    compute, key = yard.compute(profile), _new_key()
    request = WorkRequest(key, "measure", {}, {}, nodes=yard.settings.compute.profile(profile).known_nodes)
    with yard.leases.hold(key):  # keeps `gc` from deleting the worker's folder
        try:
            compute.start(request, NO_RUN.environment)
            outcome = follow(compute, key, NO_RUN, SILENT, yard.settings.compute.stall_seconds)
            if outcome is None or outcome.fault:
                cause = outcome.message if outcome else compute.diagnostics(key)
                if outcome and outcome.fault == "input":
                    raise InputError(cause)
                raise ModelyardError(
                    f"The worker failed. Check that its Python has modelyard's dependencies.\n{cause}"
                )
        finally:
            with suppress(ModelyardError):  # an unreachable back end has already raised above
                compute.discard(key)
    found = Measurement.model_validate(outcome.summary)
    device = f"{found.gpus} x {found.device}" if found.gpus else found.device
    detail = (
        f"{found.teraflops:.3g} TFLOP/s on {device}; {found.cpus} CPUs, {found.memory_bytes / 1e9:,.0f} GB of "
        f"memory, {found.scratch_bytes / 1e9:,.1f} GB of scratch; Python {found.python}, torch {found.torch}"
    )
    if found.scratch_bytes < _LOW_DISK_BYTES:
        raise ConcernError(f"{detail}. Run `modelyard gc`, or give the profile a larger `scratch` folder.")
    return detail


def _serving(yard: Yard, profile: str) -> str:
    deployer = yard.deployer(profile)
    deployer.check()
    awake = [
        each
        for each in yard.submissions.with_endpoints(*SERVING, asleep=False)
        if yard.serving_profile(each) == profile
    ]
    settings = yard.settings.serving
    concerns = deployer.review(settings.programs(profile)) if settings.profile(profile).gpus else []
    if silent := [each.id for each in awake if not deployer.probe(live_label(each))]:
        concerns.append(f"Not answering: {', '.join(silent)}. `modelyard up` starts them again.")
    if concerns:
        raise ConcernError("\n".join(concerns))
    found = f"ready; endpoints that answer: {len(awake)}"
    is_here = settings.profile(profile).kind == "local"
    if is_here and not settings.programs(profile).find_llama_server() and has_avx512():
        return (
            f"{found}. This processor has AVX-512, which the built-in llama.cpp does not use. To read prompts "
            "faster, build llama-server on this machine and set serving.llama_server to its path."
        )
    return found


def _new_key() -> str:
    return f"doctor-{uuid.uuid4().hex[:24]}"
