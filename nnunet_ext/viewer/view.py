"""`nnunet_ext.view`."""

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import PathLike, Paths
from nnunet_ext.segmentation.results import open_results
from nnunet_ext.viewer.cohort import Cohort
from nnunet_ext.viewer.server import Viewer


def view(folder: PathLike, *, slides: Paths | None = None, port: int | None = None, browser: bool = True) -> Viewer:
    """Starts a viewer of the results in `folder`, and returns at once. `slides` is where moved slides now lie."""
    viewer = Viewer(Cohort(open_results(folder), arguments.as_paths(slides or ())), port or 0)
    if browser:
        viewer.open_in_browser()
    return viewer
