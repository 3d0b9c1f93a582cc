"""From a checkpoint to the settings that it is planned with, and from its layout to a running back end."""

from collections.abc import Callable
from functools import partial
from warnings import catch_warnings, simplefilter

from unstall.backends.devices import AllowedDevices
from unstall.backends.lossless import lossless_by_default
from unstall.backends.partitions import open_partition, open_split
from unstall.backends.protocol import Backend
from unstall.core.errors import ArgumentError
from unstall.formats.checkpoint import Checkpoint
from unstall.ir.encodings import Blocks
from unstall.ir.spec import Alibi, Attention, ModelSpec
from unstall.load_options import LoadOptions
from unstall.passes.part_experts import mixture_layers
from unstall.placement.layout import Layout
from unstall.placement.settings import BackendSettings, DraftHeadSettings
from unstall.quant.calibration import Sequences, calibration_ids, needs_calibration
from unstall.quant.supply import WeightSupply


def backend_settings(checkpoint: Checkpoint, options: LoadOptions, device: str = "cpu") -> BackendSettings:
    spec = checkpoint.spec
    context = options.context or spec.context
    # Only ALiBi is made to reach past the length that it was trained on.
    mixers = [layer.mixer for layer in spec.layers]
    has_alibi = all(isinstance(mixer, Attention) and isinstance(mixer.position, Alibi) for mixer in mixers)
    if context > spec.context and not has_alibi:
        longest = max(spec.context, checkpoint.longest_context)
        raise ArgumentError(f"context is {context}, but this model has positions for {longest} tokens. Lower it.")
    return BackendSettings(
        checkpoint.stored_dtype,
        context,
        options.quantize,
        options.dtype,
        device,
        options.threads,
        options.cache_tokens,
        stored=checkpoint.stored,
        context_asked=options.context is not None,
        state_slots=options.state_slots,
        n_cpu_moe=_n_cpu_moe(spec, options),
        kv_cache=options.kv_cache,
        lossless_by_default=lossless_by_default(checkpoint, options),
        draft_head=_draft_head(checkpoint, options),
    )


def _draft_head(checkpoint: Checkpoint, options: LoadOptions) -> DraftHeadSettings | None:
    if options.draft != "mtp":
        return None
    head = checkpoint.draft_head()
    ends = {name: encoding for name, encoding in checkpoint.stored.items() if name in ("embedding", "head")}
    return DraftHeadSettings(head.spec, {**head.stored, **ends})


def idle_cpu_moe(spec: ModelSpec, options: LoadOptions, has_gpu: bool) -> tuple[str, ...]:
    """A note, if experts are asked to stay in RAM and that changes nothing."""
    if not (options.cpu_moe or options.n_cpu_moe) or (has_gpu and _n_cpu_moe(spec, options)):
        return ()
    if not (mixtures := mixture_layers(spec)):
        why = "this model has no experts. To leave room on a GPU, set vram_budget"
    elif not has_gpu:
        why = "no GPU is in use: the whole model is in RAM"
    else:
        why = f"it counts dense layers too, and this model's experts begin at n_cpu_moe={mixtures[0] + 1}"
    return (f"{options.cpu_moe_keyword} has no effect, as {why}.",)


def quantising_again(checkpoint: Checkpoint, options: LoadOptions) -> tuple[str, ...]:
    """A note of what `quantize` does to a checkpoint that is already quantised."""
    layers = {
        each for name, each in checkpoint.stored.items() if isinstance(each, Blocks) and name.startswith("layers.")
    }
    if not (options.quantize and layers):
        return ()
    bits, effects = 4 if options.quantize == "int4" else 8, []
    if kept := sorted({encoding.label for encoding in layers if encoding.bits <= bits}):
        effects.append(f"leaves its {', '.join(kept)} matrices as they are")
    if wider := sorted({encoding.label for encoding in layers if encoding.bits > bits}):
        effects.append(
            f"rounds its {', '.join(wider)} matrices a second time, which loses more than the original would,"
        )
    return (
        f"{checkpoint.name} is already quantised, so quantize={options.quantize!r} {' and '.join(effects)} and "
        "quantises any that are still floats. Leave it out to run the file as it is.",
    )


def _n_cpu_moe(spec: ModelSpec, options: LoadOptions) -> int:
    """0 if those layers have no experts."""
    asked = len(spec.layers) if options.cpu_moe else options.n_cpu_moe
    return max((index + 1 for index in mixture_layers(spec) if index < asked), default=0)


def open_layout(
    layout: Layout, checkpoint: Checkpoint, allowed: AllowedDevices, threads_of: Backend | None = None
) -> Backend:
    """On the CPU, it takes turns on the threads of the back end `threads_of`, if there is one."""
    calibration: Sequences = ()
    if needs_calibration(partition.program for partition in layout.partitions):
        calibration = calibration_ids(checkpoint.spec, checkpoint.tokenizer)
    supply = _supply(checkpoint, calibration)  # for ranks too, so that a bad file is reported once, and from here
    if layout.kind == "ranks":
        from unstall.backends.ranks import RankConfig, open_ranks

        open_supply = partial(_supply_again, checkpoint.reopener(), calibration)
        return open_ranks(RankConfig(checkpoint.spec, layout.partitions[0].settings, allowed, open_supply))
    if layout.kind == "split":
        return open_split(layout, supply, threads_of)
    return open_partition(layout.partitions[0], supply, threads_of)


def _supply(checkpoint: Checkpoint, calibration: Sequences) -> WeightSupply:
    return WeightSupply(checkpoint.open_weights(), checkpoint.name, checkpoint.identity(), calibration)


def _supply_again(open_checkpoint: Callable[[], Checkpoint], calibration: Sequences) -> WeightSupply:
    with catch_warnings():
        simplefilter("ignore")  # the user has had them once
        return _supply(open_checkpoint(), calibration)
