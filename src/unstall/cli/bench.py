"""`unstall bench`"""

import json
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from unstall.cli.flags import JsonFlag, LoadFlags
from unstall.cli.terminal import tell


def bench(
    loading: LoadFlags,
    prompt_tokens: Annotated[int, Option("--prompt-tokens", "-p", min=1, help="For prefill.")] = 512,
    new_tokens: Annotated[int, Option("--max-new-tokens", "-n", min=2, help="For decode.")] = 64,
    turns: Annotated[int, Option("--turns", "-r", min=1, help="The figures are medians over these.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Measure prefill and decode speed, and the share of this machine's memory bandwidth."""
    from unstall.core.sizes import format_bytes
    from unstall.doctor.speed import measure_speed

    # Random tokens repeat themselves, which would flatter drafts.
    with replace(loading, prefix_cache=False, draft=loading.draft or "none").load() as model:
        tell(model.placement)
        speed = measure_speed(model, prompt_tokens, new_tokens, turns)
    if as_json:
        print(json.dumps({"model": loading.name, **asdict(speed)}))
        return
    print(f"prefill  {speed.prefill_tokens_per_second:9,.1f} tokens/s  over {speed.prompt_tokens} tokens")
    print(f"decode   {speed.decode_tokens_per_second:9,.1f} tokens/s  over {speed.new_tokens} tokens")
    print(
        f"Decode reads weights at {speed.bytes_per_token * speed.decode_tokens_per_second / 1e9:,.1f} GB/s: "
        f"{speed.bandwidth_share:.0%} of the {speed.bandwidth_bytes_per_second / 1e9:,.1f} GB/s measured here."
    )
    if len(speed.devices) > 1:
        for device in speed.devices:
            size, bandwidth = device.bytes_per_token, device.bandwidth_bytes_per_second
            print(
                f"{device.name:<8} {format_bytes(size):>10} a token at {bandwidth / 1e9:,.1f} GB/s: "
                f"at least {1e3 * size / bandwidth:,.2f} ms"
            )
