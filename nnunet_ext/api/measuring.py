"""`nnunet_ext.measure`."""

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Pairs, PathLike, Texts
from nnunet_ext.training import measure as measuring


def measure(
    recipes: PathLike | Texts = None,
    *,
    settings: Pairs = None,
    batch_size: int | None = None,
    passes: int | None = None,
    device: str | None = None,
) -> measuring.Measured:
    """The parameters, multiply-adds, latency and memory of each recipe's network. It needs no dataset.

    With no `recipes` it takes the networks of the HT-Net paper's Table 8.
    """
    return measuring.measure(arguments.as_texts(recipes), arguments.as_settings(settings), batch_size, passes, device)
