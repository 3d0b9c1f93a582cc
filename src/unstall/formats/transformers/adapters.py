"""Which base model and which PEFT adapter a folder or repository stands for."""

from unstall.core.errors import CheckpointError, warn
from unstall.files.folder import Files
from unstall.files.locate import locate
from unstall.files.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Lora, check_settings
from unstall.files.shards import WEIGHT_FILES, open_shards, versions
from unstall.formats.transformers.config import CONFIG
from unstall.load_options import LoadOptions, ModelName


def is_adapter(files: Files) -> bool:
    return ADAPTER_CONFIG in files.names()


def base_and_adapter(named: Files, options: LoadOptions) -> tuple[Files, Files | None]:
    """As transformers has it when PEFT is installed. An `adapter` in the options takes the place of the files' own."""
    has_model = named.first(WEIGHT_FILES) is not None
    base = named_base(named, options) if is_adapter(named) and not has_model else named
    if options.adapter is not None:
        return base, None if options.adapter is False else find_adapter(options.adapter, options)
    if not is_adapter(named):
        return base, None
    if not has_model:
        return base, named
    runs_alone = "so its own weights are used, with no adapter. Pass adapter=False to say that this is meant"
    if named.first(ADAPTER_WEIGHTS) is None:
        warn(f"{named.name} has {ADAPTER_CONFIG} but not the adapter's weights, {runs_alone}.")
        return named, None
    if not named.is_on_hub:
        return named, named
    # A repository's own weights often have the adapter merged in already, so transformers takes the base's.
    try:
        return named_base(named, options), named
    except CheckpointError as error:
        warn(f"{named.name} has an adapter whose base cannot be had, {runs_alone}. {error}")
        return named, None


def find_adapter(source: ModelName, options: LoadOptions) -> Files:
    return locate(source, [(ADAPTER_CONFIG,), ADAPTER_WEIGHTS], hub=options.hub_for_others)


def named_base(adapter: Files, options: LoadOptions) -> Files:
    settings = adapter.json(ADAPTER_CONFIG) or {}
    check_settings(adapter.name, settings)  # before the base is downloaded
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    cure = f"Load the base model with adapter={adapter.name!r}."
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"{adapter.name} is an adapter that does not name its base model. {cure}")
    try:
        base = locate(name, [WEIGHT_FILES, (CONFIG,)], revision, options.hub_for_others)
    except CheckpointError as error:
        raise CheckpointError(f"{adapter.name} is an adapter for {name!r:.200}. {error} {cure}") from error
    if is_adapter(base) and base.first(WEIGHT_FILES) is None:
        raise CheckpointError(f"{adapter.name} is an adapter for {name!r:.200}, which is an adapter too. {cure}")
    return base


def read_adapter(files: Files) -> tuple[Lora, list[object]]:
    """With what tells this version of it from any other."""
    settings, weights = files.json(ADAPTER_CONFIG), files.first(ADAPTER_WEIGHTS)
    if settings is not None:
        check_settings(files.name, settings)
    if settings is None or weights is None:
        raise CheckpointError(
            f"{files.name} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {' or '.join(ADAPTER_WEIGHTS)}."
        )
    tensors = open_shards(files.fetch([weights]))
    return Lora(files.name, settings, tensors), [*versions(tensors), settings]
