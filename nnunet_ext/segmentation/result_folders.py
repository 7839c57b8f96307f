"""The names of the files in a folder of results, and where its predictions and replaced results go."""

from pathlib import Path

from nnunet_ext.storage.work import dated_folder

SUMMARY_FILE = "summary.json"
MASK_FILE = "mask.ome.tif"
TISSUE_FILE = "tissue.ome.tif"
OUTLINES_FILE = "outlines.geojson"
ASAP_FILE = "outlines.xml"
DETECTIONS_FILE = "detections.csv"
OBJECTS_FILE = "objects.csv"
PREVIEW_FILE = "preview.png"
PROBABILITIES_FILE = "probabilities.ome.tif"
DISAGREEMENT_FILE = "disagreement.ome.tif"
REGIONS_FILE = "regions.geojson"
BED_FILE = "tumour_bed.geojson"
COMPARTMENTS_FILE = "compartments.ome.tif"
MARGIN_FILE = "invasive_margin.geojson"
REFERENCE_FILE = "reference.ome.tif"
COMPARISON_FILE = "comparison.png"
# Of the whole cohort, beside the slides' folders.
COHORT_FILE = "cohort.json"
INDEX_FILE = "index.html"
TABLE_FILE = "summary.csv"
SCORES_FILE = "scores.json"
BY_REGION_FILE = "by_region.csv"
BY_COMPARTMENT_FILE = "by_compartment.csv"
BY_REGION_AND_COMPARTMENT_FILE = "by_region_and_compartment.csv"
BY_PATIENT_FILE = "by_patient.csv"
STUDY_FILE = "study.csv"
AGREEMENT_FILE = "agreement.csv"
CHALLENGE_FOLDER = "camelyon16"
PREDICTIONS = ".predictions"
UNFINISHED = ".unfinished"
REPLACED = "replaced"


def prediction_file(output: Path, content: str | None) -> Path:
    """Where a folder of results keeps the prediction of the slide with that hash."""
    return output / PREDICTIONS / f"{content}.zip"


def set_aside(folder: Path) -> None:
    """Moves a result to `replaced`. It is never deleted, since its outlines may have been corrected by hand."""
    if folder.exists():
        folder.replace(dated_folder(folder.parent / REPLACED, folder.name))
