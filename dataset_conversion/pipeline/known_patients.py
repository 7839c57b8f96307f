"""The patients of a dataset that is being extended, who keep their folds whatever a later table calls them."""

from collections import defaultdict

from dataset_conversion.pipeline.cases import Split
from nnunet_ext.datasets.patients import Groups, patients_where_named
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import UserError, refuse_all, some_of
from nnunet_ext.storage.names import identifier_key


class KnownPatients:
    """An earlier dataset's patients, with their names and folds.

    `other_names` has the dataset's name for each further one that a table has given a patient. `held_out_by` has the
    folds that do not train on each training patient.
    """

    def __init__(self, dataset: RawDataset) -> None:
        self._dataset = dataset
        rows = dataset.manifest.values()
        self._patient_of = {row["slide"]: row["patient"] for row in rows}
        self._spelling = {identifier_key(patient): patient for patient in self._patient_of.values()}
        self.other_names = dataset.other_patient_names
        learnt = [{dataset.manifest[case]["patient"] for case in fold["train"]} for fold in dataset.folds]
        self.held_out_by = {
            patient: {number for number, known in enumerate(learnt) if patient not in known}
            for patient in {row["patient"] for row in rows if row["split"] == "train"}
        }

    def learn_names(self, table: Groups | None, pattern: str | None) -> None:
        """Reads what the user now calls the patients of known slides, and refuses one who would be in two folds."""
        stands_for: dict[str, set[str]] = defaultdict(set)
        spelt = {}
        for slide, name in patients_where_named(self._patient_of, table, pattern).items():
            spelt[identifier_key(name)] = name
            stands_for[identifier_key(name)].add(self._patient_of[slide])
            if known := self._known_as(name):
                stands_for[identifier_key(name)].add(known)
        refuse_all(
            f"{self._dataset.folder.name} has these patients in different folds or sets, so they cannot be one. "
            "Correct their names or, if those are right, convert all the slides anew:",
            [
                f"{spelt[key]} would be {some_of(sorted(patients))}."
                for key, patients in stands_for.items()
                if len({self._place_of(patient) for patient in patients}) > 1
            ],
        )
        self.other_names |= {key: min(known) for key, known in stands_for.items() if not self._known_as(spelt[key])}

    def _known_as(self, name: str) -> str | None:
        key = identifier_key(name)
        return self._spelling.get(key) or self.other_names.get(key)

    def _place_of(self, patient: str) -> frozenset[int] | None:
        return frozenset(self.held_out_by[patient]) if patient in self.held_out_by else None

    def as_known(self, name: str) -> str:
        """The dataset's own name for a patient, if it has them."""
        return self._known_as(name) or name

    def split_of(self, patient: str, slide: str, test_only: bool) -> Split:
        """Whether a new slide is trained or tested on. It follows its patient."""
        is_trained_on = patient in self.held_out_by
        if test_only and is_trained_on:
            raise UserError(
                f"{slide} is of {patient}, whom {self._dataset.folder.name} trains on, so it is no test slide. Leave "
                "out --test-only, or leave it out with --skip."
            )
        is_tested = not is_trained_on and identifier_key(patient) in self._spelling
        return "test" if test_only or is_tested else "train"
