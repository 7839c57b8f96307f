"""`methods.md` beside a report: the Methods text of how its models were trained and scored."""

from collections.abc import Iterator, Mapping, Sequence

from nnunet_ext.comparison.scored_models import SET_TITLES, Comparison, Entry
from nnunet_ext.comparison.whole_slide_tables import SlideScore, whole_slide_figures
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.methods.data import about_data, about_labels, source_of
from nnunet_ext.methods.document import HOW_TO_USE, Document
from nnunet_ext.methods.prediction import about_cleanup, about_windows
from nnunet_ext.methods.provenance import Provenance, recount
from nnunet_ext.methods.scores import about_cross_validation, about_scores, estimate
from nnunet_ext.methods.training import about_versions
from nnunet_ext.methods.wording import counted, named, paragraph
from nnunet_ext.models.model import load_model
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.pages.tables import figure
