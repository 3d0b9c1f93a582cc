"""Opens the back ends that a plan calls for."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from unstall.backends.split import SplitBackend
from unstall.core.backend import Backend, BackendSettings, Group, ShareBackend
from unstall.core.spec import ModelSpec
from unstall.core.weights import Weights
from unstall.placement.neurons import COLD_PREDICTOR
from unstall.placement.plan import Plan, Share


def open_share(
    share: Share,
    weights: Weights,
    settings: BackendSettings,
    beside: Backend | None = None,
    group: Group | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
) -> ShareBackend:
    """`weights` are the whole model's. On the CPU, a back end opened `beside` another takes turns on its threads."""
    if share.device.kernels == "torch":
        from unstall.backends import torch

        return torch.open_share(share, share.cut(weights), settings, group, importance)
    from unstall.backends import native

    # Ranks calibrate together, so one of them must not skip that for having found its weights in the cache.
    if group is not None and settings.calibration:
        settings = replace(settings, identity=None)
    elif settings.identity is not None and share.cut_name:
        settings = replace(settings, identity=f"{settings.identity}, {share.cut_name}")
    return native.open_share(share, share.cut(weights), settings, beside, group, importance)


def open_split(
    spec: ModelSpec, plan: Plan, weights: Weights, settings: BackendSettings, beside: Backend | None = None
) -> SplitBackend:
    importance = None
    if settings.calibration:
        from unstall.backends import torch

        card = next(share.device for share in plan.shares if share.device.kernels == "torch")
        importance = torch.measure_importance(spec, card, weights, settings)
        # The cold neurons' rows of a predictor read the same inputs as the hot ones'.
        importance |= {name.replace("predictor_out", COLD_PREDICTOR): squares for name, squares in importance.items()}
    with ExitStack() as unless_opened:
        backends = []
        for share in plan.shares:
            backends.append(open_share(share, weights, settings, beside, importance=importance))
            unless_opened.callback(backends[-1].close)
        split = SplitBackend(plan, backends)
        unless_opened.pop_all()
    return split
