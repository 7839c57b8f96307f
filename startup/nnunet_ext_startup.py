"""Adds our trainers to nnU-Net's search path.

`nnunet_ext.pth` imports this at every interpreter start, so it may import only what is loaded already.
"""

import os

_FOLDER = os.path.join(os.path.dirname(__file__), "nnunet_ext_trainers")  # noqa: PTH118, PTH120
_VARIABLE = "nnUNet_extTrainer"
_entries = [entry for entry in os.environ.get(_VARIABLE, "").split(os.pathsep) if entry]
if _FOLDER not in _entries:
    os.environ[_VARIABLE] = os.pathsep.join([*_entries, _FOLDER])
