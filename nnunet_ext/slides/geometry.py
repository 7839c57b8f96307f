"""The one place that converts between level-0 pixels, model pixels and micrometres."""

from nnunet_ext.errors import UserError

FINEST_MPP = 0.05
COARSEST_MPP = 32.0


def checked_mpp(mpp: float, option: str) -> float:
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UserError(
            f"{option} {mpp:g} is no plausible resolution. Give micrometres per pixel, from {FINEST_MPP:g} to "
            f"{COARSEST_MPP:g}: about 0.25 at 40x and 0.5 at 20x."
        )
    return mpp
