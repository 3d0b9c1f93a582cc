"""`diagnose`: chooses how to measure a model."""

import sys
import threading
from typing import Any

from unstall.core import checks
from unstall.core.errors import UnsupportedError
from unstall.doctor import machine as examining
from unstall.doctor import of_unstall
from unstall.doctor.records import Interface, MachineInfo, Measurements
from unstall.doctor.report import Report
from unstall.doctor.runs import RunSettings, read_settings
from unstall.model import Model

_ONE_AT_A_TIME = threading.Lock()  # two would time each other, and a process has one profiler


def diagnose(model: Any, input_ids: Any = None, **generate_kwargs: Any) -> Report:
    """Run a few short generations, and report what they lose time to. The model is left as it was.

    Args:
        model: from `unstall.load`, `unstall.hf`, transformers or PEFT. Nothing else should be using it.
        input_ids: a prompt or a batch like yours, in the form that its `generate` takes. By default 16 arbitrary ids.
        generate_kwargs: passed to its `generate`, except those that would end a text early, stream it or draft.

    The report prints as text, and has `findings` (each with `id`, `evidence`, `fix` and `seconds`), `to_dict()` and
    `save_html(path)`.
    """
    interface, settings = _interface_of(model), read_settings(generate_kwargs)
    with _ONE_AT_A_TIME:
        machine = examining.examine_machine()
        return Report(machine, measure(model, interface, input_ids, settings, machine)[0])


def measure(
    model: Any, interface: Interface, prompt: Any, settings: RunSettings, machine: MachineInfo
) -> tuple[Measurements, list[Any]]:
    """Also returns the traced steps, where the back end has them."""
    if interface != "transformers":
        return of_unstall.measure(model, interface, prompt, settings, machine)
    from unstall.doctor import of_transformers

    return of_transformers.measure(model, prompt, settings, machine), []


def _interface_of(model: Any) -> Interface:
    if isinstance(model, Model):
        return "library"
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        wanted = "a loaded model that can generate, from unstall or transformers (for a pipeline, its .model)"
        raise checks.refuse("model", model if isinstance(model, str) else type(model), wanted)
    if isinstance(getattr(type(model), "unstall_model", None), property):
        return "drop-in"
    if {"generate", "unstall_model"} <= vars(model).keys():
        return "accelerated"
    if getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedError("diagnose measures decoder-only models, and this one has an encoder too.")
    return "transformers"
