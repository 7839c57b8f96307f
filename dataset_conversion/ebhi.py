"""`convert ebhi`: EBHI-Seg's colorectal epithelium, as it ships."""

from pathlib import Path

from dataset_conversion.options import EbhiOptions
from dataset_conversion.patches import check_files
from dataset_conversion.pipeline.cases import Case, write_case
from dataset_conversion.pipeline.cohort import Cohort
from dataset_conversion.pipeline.writer import Converted, drafting
from nnunet_ext.datasets.ebhi import CREDIT, case_number, root_of
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import IMAGE_SUFFIXES, read_rgb
from nnunet_ext.options.shared import MaskOptions
from nnunet_ext.runtime.progress import track
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.names import safe_names
from nnunet_ext.storage.pairing import Pairing, pair_by_stem, subfolder


def convert_ebhi(options: EbhiOptions) -> Converted:
    """Converts EBHI-Seg, with folds by case. The release gives no resolution, so only the user's `mpp` is recorded."""
    mpp = options.mpp
    with drafting(options, options.source) as draft:
        pairing, skipped = _pair(root_of(options.source))
        masks = check_files(pairing, MaskOptions(labels="255=epithelium"))
        cases = []
        for key, name in track(safe_names(pairing.images).items(), "Writing cases"):
            image = pairing.images[key]
            content = write_case(draft.folder, name, read_rgb(image), masks.read(pairing.partners[key]))
            number = case_number(image)
            extra = {"diagnosis": image.parents[1].name}
            cases.append(Case(name, content, patient=number, slide=number, mpp_x=mpp, mpp_y=mpp, extra=extra))
        cohort = Cohort(masks.labels, cases, {"mpp": mpp}, "patient", CREDIT, warnings=masks.warnings, skipped=skipped)
        cohort.cross_validate(options.seed)
        return draft.publish(cohort)


def _pair(source: Path) -> tuple[Pairing, list[tuple[str, str]]]:
    """Keyed by diagnosis and name, since a name can occur under several diagnoses."""
    whole = Pairing({}, {}, [], [])
    skipped = []
    for diagnosis in sorted(source.glob("[!.]*")):
        images, labels = subfolder(diagnosis, "image"), subfolder(diagnosis, "label")
        if images is None or labels is None:
            skipped.append((diagnosis.name, "not a diagnosis with the folders image and label"))
            continue
        pairing = pair_by_stem(visible_files(images, IMAGE_SUFFIXES), visible_files(labels, IMAGE_SUFFIXES))
        whole.problems.extend(pairing.problems)
        whole.orphans.extend(pairing.orphans)
        for stem, image in pairing.images.items():
            if stem in pairing.partners:
                key = f"{diagnosis.name.replace(' ', '-')}_{stem}"
                whole.images[key], whole.partners[key] = image, pairing.partners[stem]
            else:
                skipped.append((image.relative_to(source).as_posix(), "has no mask"))
    if not whole.images:
        raise FileError(
            source, "holds no DIAGNOSIS/image and DIAGNOSIS/label. Give the folder of the unpacked release."
        )
    return whole, skipped
