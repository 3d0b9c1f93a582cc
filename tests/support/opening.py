"""Back ends for a spec and its weights, with no checkpoint and no engine."""

from unstall.backends.opening import open_share
from unstall.backends.planning import Request, plan_here
from unstall.placement.hardware import Device
from unstall.placement.sizing import fit_whole

META_CARD = Device("meta", "torch", 80 * 2**30, 2e12, capability=(8, 0))  # holds shapes and no values


def whole_share(backend, spec, settings):
    if settings.device == "meta":
        return fit_whole(spec, META_CARD, settings)
    (share,) = plan_here(spec, settings, Request(backend, settings.device)).shares
    return share


def open_whole(backend, spec, weights, settings, beside=None):
    return open_share(whole_share(backend, spec, settings), weights, settings, beside)
