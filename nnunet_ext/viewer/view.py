"""`nnunet_ext.view`."""

from nnunet_ext.segmentation.results import open_results
from nnunet_ext.viewer.cohort import Cohort
from nnunet_ext.viewer.options import ViewOptions
from nnunet_ext.viewer.server import Viewer


def view(options: ViewOptions) -> Viewer:
    """Starts a viewer of the results in `folder`, and returns at once. It serves until it is closed."""
    viewer = Viewer(Cohort(open_results(options.folder), options.slides), options.port or 0)
    if options.browser:
        viewer.open_in_browser()
    return viewer
