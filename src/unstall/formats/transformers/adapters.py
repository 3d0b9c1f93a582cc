"""Which base model and which PEFT adapter a folder or repository stands for."""

from unstall.core.errors import CheckpointError, UnsupportedError, warn
from unstall.files.folder import Files
from unstall.files.locate import Hub, hub_for_others, locate
from unstall.files.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Lora, check_settings
from unstall.files.shards import WEIGHT_FILES, open_shards, versions
from unstall.formats.transformers.config import CONFIG, saved_config
from unstall.formats.transformers.quantised import quantiser_settings
from unstall.load_options import LoadOptions, ModelName


def is_adapter(files: Files) -> bool:
    return ADAPTER_CONFIG in files.names()


def base_and_adapter(named: Files, options: LoadOptions) -> tuple[Files, Files | None]:
    """As transformers has it when PEFT is installed. An `adapter` in the options takes the place of the files' own."""
    is_adapter_alone = False
    if is_adapter(named):
        named.complete()  # a cache with only the adapter, or only the model, says nothing of the other
        is_adapter_alone = named.first(WEIGHT_FILES) is None
    base = named_base(named, options.hub) if is_adapter_alone else named

    if options.adapter is False:
        return base, None
    if options.adapter is not None:
        return base, find_adapter(options.adapter, options)
    if is_adapter_alone:
        return base, named
    return _model_with_adapter(named, options) if is_adapter(named) else (named, None)


def _model_with_adapter(files: Files, options: LoadOptions) -> tuple[Files, Files | None]:
    runs_alone = "so its own weights are used, with no adapter. Pass adapter=False to say that this is meant"
    if files.first(ADAPTER_WEIGHTS) is None:
        warn(f"{files.name} has {ADAPTER_CONFIG} but not the adapter's weights, {runs_alone}.")
        return files, None
    if not files.is_on_hub:
        try:
            check_settings(files.name, files.json(ADAPTER_CONFIG) or {})
        except UnsupportedError as error:
            raise UnsupportedError(f"{error} For the model without it, pass adapter=False.") from None
        return files, files
    # A repository's own weights often have the adapter merged in already, so transformers takes the base's.
    try:
        base = named_base(files, options.hub)
        if quantiser_settings(base.name, saved_config(base), base):
            raise UnsupportedError(f"{base.name} is quantised.")
    except (CheckpointError, UnsupportedError) as error:
        warn(f"{files.name} has an adapter that cannot be merged into its base, {runs_alone}. {error}")
        return files, None
    return base, files


def find_adapter(source: ModelName, options: LoadOptions) -> Files:
    return locate(source, [(ADAPTER_CONFIG,), ADAPTER_WEIGHTS], hub=hub_for_others(options.hub))


def named_base(adapter: Files, hub: Hub) -> Files:
    settings = adapter.json(ADAPTER_CONFIG) or {}
    check_settings(adapter.name, settings)  # before the base is downloaded
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    cure = f"Load the base model with adapter={adapter.name!r}."
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"{adapter.name} is an adapter that does not name its base model. {cure}")
    try:
        base = locate(name, [WEIGHT_FILES, (CONFIG,)], revision, hub_for_others(hub))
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
