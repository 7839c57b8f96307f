"""Tells which of the slides that `segment` scores were trained on, or are of a patient who was."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.datasets.format import DESCRIPTION_FILE, our_section
from nnunet_ext.datasets.patients import Groups, patients_where_named
from nnunet_ext.models.model import Model
from nnunet_ext.models.seen import Candidate, Seen, recorded_seen
from nnunet_ext.results.cohort_tables import TRAINING_PATIENT, TRAINING_SLIDE
from nnunet_ext.storage.files import read_json
from nnunet_ext.storage.names import identifier_key


@dataclass(frozen=True)
class TrainingTissue:
    """What any of a model's folds has `seen`. It is not `is_known` if one of them does not say.

    `pattern` finds patients in names as the model's dataset did. Unless `by_name`, equal names are chance.
    """

    seen: Seen
    is_known: bool
    pattern: str | None
    by_name: bool

    @classmethod
    def of(cls, model: Model, groups: Groups | None, by_name: bool) -> "TrainingTissue":
        """`groups` may list training slides too, under other names for their patients than the dataset's."""
        records = [recorded_seen(model.folder, fold) for fold in model.card.folds]
        seen = Seen()
        for record in filter(None, records):
            seen |= record
        seen |= Seen(patients=list(map(identifier_key, patients_where_named(seen.slides, groups, None).values())))
        return cls(seen, all(record and record.is_whole for record in records), _patient_pattern(model.folder), by_name)

    def among(self, slides: Mapping[str, Candidate]) -> dict[str, str]:
        """Why each of those that cannot test the model cannot."""
        own = Seen(slides=self.seen.slides, pixels=self.seen.pixels)
        found = {
            name: TRAINING_SLIDE
            for name, slide in slides.items()
            if own.includes("", slide.file.name, slide.hashes, self.by_name)
        }
        patients = {identifier_key(slides[name].patient) for name in found}
        patients |= set(self.seen.patients) if self.by_name else set()
        by_pattern = patients_where_named([slide.file.name for slide in slides.values()], None, self.pattern)
        for name, slide in slides.items():
            names = filter(None, (slide.patient, by_pattern.get(slide.file.name)))
            if not patients.isdisjoint(map(identifier_key, names)):
                found.setdefault(name, TRAINING_PATIENT)
        return found


def _patient_pattern(model: Path) -> str | None:
    file = model / DESCRIPTION_FILE
    return our_section(read_json(file), file).get("settings", {}).get("patient_pattern") if file.is_file() else None
