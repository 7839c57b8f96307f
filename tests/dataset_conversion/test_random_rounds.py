"""Random rounds of drafting, editing and extending, against a picture of what the person really checked."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely

from tests import editors
from tests.editors import Drawn, disc, reviewed
from tests.loops import IGNORE, MARKS, ON_TISSUE, Loop, painted, pixels_of

ROUNDS = 5
# Where boxes and brush dabs go: on tissue, and above the mark of other tissue.
LOWEST, HIGHEST = (50, 50), (330, 240)


class Person:
    """Works on one slide. `taught` and `scored` are what they may expect of a dataset."""

    def __init__(self, generator, has_marks):
        self.generator, self.uses_asap = generator, generator.random() < 0.4
        self.objects, self.boxes = list(MARKS) if has_marks else [], []
        marks = [replace(each, geometry=shapely.set_precision(each.geometry, 0.01)) for each in self.objects]
        self.taught, self.scored = painted(marks), painted(marks)
        self.is_sure = ~pixels_of()

    def correct(self, result, file):
        drafts = (editors.open_in_asap if self.uses_asap else editors.open_in_qupath)(result)
        keeps_names = self.chance(0.5)
        # Their earlier objects are still on the slide, or some of them, or they began anew.
        share = self.generator.choice([1, 0.6, 0])
        self.objects = [each for each in self.objects if self.chance(share)]
        if self.uses_asap:
            # Rounding to whole pixels would make new marks of them.
            self.objects = [each for each in self.objects if each not in MARKS]
        box = self.new_box()
        for draft in drafts:
            self.objects += self.edited(draft, box, keeps_names)
        x, y = self.generator.uniform(box.bounds[:2], box.bounds[2:])
        self.objects += [Drawn("tumor", disc(x, y, 14)), Drawn("Reviewed", box)]
        saved = (editors.save_from_asap if self.uses_asap else editors.save_from_qupath)(file, self.objects)
        if self.chance(0.4):
            shutil.rmtree(result)
        inside = pixels_of(box)
        self.taught[inside] = tumour_in(saved)[inside]
        # A centre that lies exactly on an edge may go to either side.
        edges = shapely.buffer([each.geometry.boundary for each in saved], 0.001, quad_segs=1)
        self.is_sure[inside] = ~pixels_of(*edges)[inside]
        self.scored[inside] = IGNORE

    def chance(self, probability):
        return self.generator.random() < probability

    def new_box(self):
        while True:
            (left, top), (width, height) = (
                self.generator.integers(LOWEST, (250, 160)),
                self.generator.integers(40, 80, 2),
            )
            box = reviewed(left, top, width, height).geometry
            if all(box.intersection(old).area < 0.7 * box.union(old).area for old in self.boxes):
                self.boxes.append(box)
                return box

    def edited(self, draft, box, keeps_names):
        action = self.generator.choice(["leave", "dab", "erase", "delete", "respell", "move"])
        if draft.kind == "Exclusion" or action == "leave":
            return [draft]
        if action == "delete":
            return []
        if action == "move":
            return [draft.edited(shapely.transform(draft.geometry, lambda points: points + np.array([3.3, -2.1])))]
        if action == "respell":
            draft = replace(draft, kind="Tumour")
        else:
            brush = disc(*self.generator.choice(shapely.get_coordinates(draft.geometry)), 7)
            draft = draft.edited(draft.geometry.union(brush) if action == "dab" else draft.geometry.difference(brush))
        return [draft if keeps_names else draft.bare()]


def tumour_in(objects):
    """An exclusion cuts every outline but an island in it."""
    holes = [each.geometry for each in objects if each.kind == "Exclusion"]
    tumour = pixels_of()
    for outline in (each.geometry for each in objects if each.kind in ("tumor", "Tumour")):
        cutting = [hole for hole in holes if outline.intersection(hole).area < 0.9 * outline.area]
        tumour |= pixels_of(outline) & ~pixels_of(*cutting)
    return tumour


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 34])
def test_only_what_was_checked_trains_and_only_what_was_drawn_scores(workspace, seed):
    generator, loop = np.random.default_rng(seed), Loop(workspace)
    people = {f"s{number}": Person(generator, has_marks=True) for number in range(4)}
    patient_of = {slide: number for number, slide in enumerate(people)}
    held_out = loop.folds_of("val")
    for number in range(ROUNDS):
        # Each round's table has other names for the same patients.
        action, slide = generator.choice(["known", "known", "known", "drafted", "marked"]), f"s{generator.integers(2)}"
        if action != "known":
            slide = f"s{len(people)}"
            people[slide], patient_of[slide] = Person(generator, action == "marked"), generator.integers(6)
            loop.add_slide(slide)
        groups = loop.table({name: f"round{number}-{patient}" for name, patient in patient_of.items()})
        if action == "marked":
            editors.save_from_qupath(loop.root / "marks" / slide, MARKS)
            loop.extend("marks", "--groups", groups)
        else:
            result = loop.segment(slide, "--model-mpp", generator.choice([1, 1.3, 2]), "--min-size", 20 + number)
            people[slide].correct(result, loop.root / f"round{number}" / slide)
            loop.extend(f"round{number}", "--groups", groups)

        for name, person in people.items():
            is_wrong = (loop.labels(name) != person.taught[ON_TISSUE]) & person.is_sure[ON_TISSUE]
            assert not is_wrong.any(), (number, name, np.argwhere(is_wrong))
            assert np.array_equal(loop.labels(name, "grid"), person.scored[ON_TISSUE]), (number, name)
        for before, scored, trained in zip(held_out, loop.folds_of("val"), loop.folds_of("train"), strict=True):
            scored_patients = {patient_of[name] for name in scored}
            assert before <= scored
            assert trained == {name for name in people if patient_of[name] not in scored_patients}
