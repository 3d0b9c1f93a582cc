"""`unstall plan`"""

import json
import os
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unstall.cli.flags import JsonFlag, LoadFlags
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen

if TYPE_CHECKING:
    from unstall.doctor.forecast import Forecast, Prediction

_COLUMNS = 80
_MOST_GPUS = 256


def _hardware(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Hardware (by default, this machine's)", show_default=False, **limits)


@frozen
class HardwareFlags:
    gpu: Annotated[str | None, _hardware("A GPU's name, such as a100-80g, t4 or 3060-laptop.")] = None
    gpus: Annotated[int | None, _hardware("How many. The model is sharded over them.", min=0, max=_MOST_GPUS)] = None
    vram: Annotated[str | None, _hardware("A GPU's memory: GiB, or as in 24GB.")] = None
    bandwidth: Annotated[str | None, _hardware("A GPU's memory bandwidth: GB/s, or as in 2TB/s.")] = None
    ram: Annotated[str | None, _hardware("The CPU's memory: GiB, or as in 64GB.")] = None
    cpu_bandwidth: Annotated[str | None, _hardware("The CPU's memory bandwidth in GB/s.")] = None


def plan(loading: LoadFlags, hardware: HardwareFlags, as_json: JsonFlag = False) -> None:
    """Say what fits where, and how fast it should run. Needs no weights and no GPU."""
    from unstall.core import checks
    from unstall.core.sizes import parse_gibibytes, parse_rate
    from unstall.doctor.forecast import AssumedHardware, forecast, gpus_for
    from unstall.formats.opening import open_checkpoint
    from unstall.load_options import LoadOptions

    given = {name: value for name, value in asdict(hardware).items() if value is not None}
    for name, parse in (
        ("vram", parse_gibibytes),
        ("ram", parse_gibibytes),
        ("bandwidth", parse_rate),
        ("cpu_bandwidth", parse_rate),
    ):
        if name in given:
            given[name] = parse("--" + name.replace("_", "-"), given[name])
            if not given[name]:
                raise ArgumentError(f"--{name} must be more than 0. For the CPU alone, use --gpus 0.")
    drafts_itself = (loading.draft or "").strip().lower() == "mtp"
    if (loading.draft and not drafts_itself) or loading.adapter:
        raise ArgumentError(
            "plan counts one model with no draft but its own (mtp), and an adapter changes nothing. Leave those out."
        )
    if hardware.gpus is None and (hardware.gpu or hardware.vram):
        given["gpus"] = loading.tensor_parallel
    assumed = AssumedHardware(**given)
    backend = checks.choice("--backend", loading.backend or "auto", ("auto", "native", "torch"))
    device = checks.choice("--device", (loading.device or "auto").partition(":")[0], ("auto", "cpu", "cuda"))
    gpus = () if hardware.gpus == 0 or device == "cpu" or backend == "native" else gpus_for(assumed)
    unsharded = loading.cpu_moe or loading.n_cpu_moe or drafts_itself
    options = LoadOptions.checked(
        quantize=loading.quantize,
        dtype=loading.dtype,
        threads=loading.threads,
        context=loading.context or None,
        cache_tokens=loading.cache_tokens,
        kv_cache=loading.cache_type,
        state_slots=loading.state_slots,
        vram_budget=loading.vram_budget,
        n_cpu_moe=loading.n_cpu_moe,
        cpu_moe=loading.cpu_moe,
        draft=loading.draft or "auto",
        tensor_parallel=loading.tensor_parallel or (1 if unsharded else hardware.gpus or 1),
        revision=loading.revision,
        activation=loading.activation,
    )
    name = loading.name
    source = os.path.dirname(name) or "." if os.path.basename(name) == "config.json" else name
    answer = forecast(open_checkpoint(source, options), options, gpus, assumed)
    print(json.dumps(answer.to_dict()) if as_json else "\n".join(_report(answer)))


def _report(answer: "Forecast") -> list[str]:
    from unstall.core.sizes import format_bytes
    from unstall.doctor.forecast import holdings, resident
    from unstall.placement.report import states_in_words

    asked, layout = answer.asked, answer.asked.layout
    labels = [partition.device.label for partition in reversed(layout.partitions)]
    where = " and ".join(
        f"{labels.count(one)} x {one}" if labels.count(one) > 1 else one for one in dict.fromkeys(labels)
    )
    speed = f"{_milliseconds(asked)} ms a token ({_rates(asked)} tokens/s)"
    verdict = f"Expect {speed} on {where}, as {asked.width}."
    if not asked.fits:
        verdict = f"It does not fit. With enough RAM, expect {speed} on {where}, as {asked.width}."
    read = format_bytes(sum(partition.read_bytes for partition in layout.partitions))
    cause = "its memory's bandwidth" if 2 * layout.floor_seconds > layout.seconds else "the fixed cost of each op"
    limit = (
        f"The floor is {_number(1000 * layout.floor_seconds)} ms, as each token reads {read} of weights. "
        f"The bottleneck is {layout.bottleneck.device.name}: {cause}."
    )
    sharded = f" This is with --tensor-parallel {len(layout.partitions)}." if layout.kind == "ranks" else ""

    slots = layout.partitions[0].limits.slots
    devices = [("device", "weights", "KV, states" if slots else "KV cache", "in all", "of", "holds")]
    for partition in layout.partitions:
        used = resident(partition)
        sizes = map(format_bytes, (used.weights, used.cache, used.total, used.budget))
        devices.append((partition.device.name, *sizes, holdings(partition)))  # type: ignore[arg-type]
    precisions = [("precision", "weights", "on GPU", "floor ms", "expected ms", "tokens/s", "limit")]
    for one in {one.width: one for one in answer.precisions}.values():  # a file may be as narrow already
        weights = format_bytes(sum(partition.footprint.weights for partition in one.layout.partitions))
        figures = (
            f"{one.layout.on_gpus:.0%}",
            _number(1000 * one.layout.floor_seconds),
            _milliseconds(one),
            _rates(one),
        )
        limited = one.layout.bottleneck.device.name if one.fits else "no room"
        precisions.append((one.width, weights, *figures, limited))
    encoding = "int8 " if layout.partitions[0].settings.kv_cache == "int8" else ""
    tokens = f"The {encoding}KV cache holds up to {layout.cache_tokens:,} tokens."
    if slots:
        size = sum(partition.state_bytes for partition in layout.partitions)
        tokens += f" Beside it are {states_in_words(slots, layout.snapshots, size)}."
    if growing := [partition.footprint for partition in layout.partitions if partition.footprint.growth]:
        start = format_bytes(max(footprint.at_start for footprint in growing))
        which = f"{growing[0].device} starts with" if len(growing) == 1 else "Each GPU starts with at most"
        tokens += f" {which} {start}, and takes the rest as the cache fills."
    return [
        *_wrapped(verdict, limit + sharded),
        "",
        *_table(devices),
        "",
        *_table(precisions),
        "",
        *_wrapped(*layout.notes, " ".join([tokens, *answer.basis])),
    ]


def _milliseconds(prediction: "Prediction") -> str:
    return " to ".join(_number(1000 * seconds) for seconds in prediction.layout.expected_seconds)


def _rates(prediction: "Prediction") -> str:
    return " to ".join(_number(1 / seconds) for seconds in reversed(prediction.layout.expected_seconds))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _table(rows: list[Any]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _wrapped(*paragraphs: str) -> list[str]:
    return [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, _COLUMNS, break_on_hyphens=False)]
