"""Finds what is probably no object in a mask of objects, where every value without a name would become one."""

from collections.abc import Mapping

from nnunet_ext.errors import some_of
from nnunet_ext.imaging.label_names import BACKGROUND_NAME, IGNORE_NAME
from nnunet_ext.imaging.mask_survey import MaskSurvey
from nnunet_ext.imaging.mask_values import is_colour, spell_value

_WHITE = (255, 65535)


def doubt_about_background(mask: MaskSurvey, names: Mapping[int, str]) -> str | None:
    """Why the mask cannot be read until the user names more of its values, if that is so."""
    unnamed = {value: area for value, area in mask.areas.items() if value and value not in names}
    if negative := sorted(value for value in unnamed if value < 0):
        return (
            f"has negative values ({some_of(negative)}), which are no objects. Say what each is, as in "
            f"--label {negative[0]}=ignore, or --label {negative[0]}=0 for background."
        )
    for index, colour in mask.palette.items():
        if index in unnamed and colour not in mask.areas and names.get(colour) in (BACKGROUND_NAME, IGNORE_NAME):
            return f"has a palette, so its objects are read by index. Name {index} in place of {spell_value(colour)}."
    background = sum(area for value, area in mask.areas.items() if names.get(value) == BACKGROUND_NAME)
    if 0 not in names and 0 < mask.areas.get(0, 0) < background:
        return (
            "has the value 0 beside a larger background of another value, so 0 may be an object. If it is, number the "
            "objects from 1 on a background of 0. If not, add --label 0=0."
        )
    if (value := _likely_background(mask, unnamed, background + mask.areas.get(0, 0))) is not None:
        spelt = spell_value(value)
        return (
            f"seems to have a background of the value {spelt}, which would become an object. Save it with a "
            f"background of 0, or give --label {spelt}=0. If it is an object, give --label {spelt}=1."
        )
    return None


def _likely_background(mask: MaskSurvey, unnamed: Mapping[int, int], background_area: int) -> int | None:
    """White that outweighs the known background or, where there is none, a value that fills much of the image."""
    shown = {value: mask.palette.get(value, value) for value in unnamed}
    # A grey mask of a few values may lie within large objects, and its white may be one of them.
    is_varied = len(unnamed) > 3
    if is_varied or any(map(is_colour, mask.values)):
        for value, area in unnamed.items():
            if shown[value] in _WHITE and area > background_area:
                return value
    if is_varied and not background_area:
        largest = max(unnamed, key=unnamed.__getitem__)
        if unnamed[largest] > sum(mask.areas.values()) / 2:
            return largest
    return None
