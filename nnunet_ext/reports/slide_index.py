"""The cohort's `index.html`, `summary.csv` and `scores.json`."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.overlays import data_url
from nnunet_ext.models.card import ModelCard
from nnunet_ext.reports.figure_tables import Table, figure
from nnunet_ext.reports.pages import write_page
from nnunet_ext.results.outline_files import RESEARCH_ONLY
from nnunet_ext.results.result_folders import INDEX_FILE, PREVIEW_FILE, SCORES_FILE, TABLE_FILE, read_summary
from nnunet_ext.results.scoring import AnnotationStamps
from nnunet_ext.storage.files import flattened, write_json
from nnunet_ext.storage.outputs import OutputFolder, json_signature, page_signature
from nnunet_ext.storage.tables import write_table

INDEX_SIGNATURES: dict[str, str | None] = {
    INDEX_FILE: page_signature("<h1>Slides segmented by "),
    TABLE_FILE: r"slide,tissue_area_mm2,[^\n]*,path,(error,)?notice\n",
    SCORES_FILE: json_signature("slides", "dice_by_slide"),
}
_THUMBNAIL_SIDE = 560


def write_index(
    output: OutputFolder,
    card: ModelCard,
    summaries: Mapping[str, Summary],
    scores: Summary,
    failures: Sequence[FileError],
    notes: Sequence[str],
) -> None:
    """Covers this run's slides, and those that earlier runs segmented into `output` in the same way."""
    first = next(iter(summaries.values()))
    present = {path.name: summary for path in sorted(output.path.glob("[!.]*")) if (summary := read_summary(path))}
    listed = {name: summary for name, summary in present.items() if _is_like(summary, first)}
    _drop_outdated_scores(listed, summaries)
    rows = [_row(name, summary) for name, summary in listed.items()]
    rows += [
        {"slide": Path(failure.path).name, "path": str(failure.path), "error": failure.problem} for failure in failures
    ]
    used = list(dict.fromkeys(itertools.chain(*rows)))
    last = [column for column in ("warning", "path", "error") if column in used]
    columns = [*(column for column in used if column not in last), *last, "notice"]
    with output.writing(TABLE_FILE) as file:
        write_table(file, columns, (row | {"notice": RESEARCH_ONLY} for row in rows))
    if scores:
        with output.writing(SCORES_FILE) as file:
            write_json(file, scores)
    else:
        output.remove(SCORES_FILE)
    previews = {name: output.path / name / PREVIEW_FILE for name in listed}
    with output.writing(INDEX_FILE) as file:
        write_page(
            file,
            "slides.html",
            title=f"Slides segmented by {card.name}",
            card=card,
            settings=first["settings"],
            notice=RESEARCH_ONLY,
            warnings=[*failures, *(f"{name}: {each}" for name in listed for each in listed[name]["warnings"])],
            notes=notes,
            unlisted=sorted(present.keys() - listed.keys()),
            tables=[_measures(listed), *([_scores(scores)] if scores else [])],
            previews=[(name, quote(name), _thumbnail(path)) for name, path in previews.items() if path.is_file()],
        )


def _is_like(summary: Summary, other: Summary) -> bool:
    """A result of 0.1.0 records no clean-up. It is listed, and carries a warning."""
    same_model = all(summary["model"][key] == other["model"][key] for key in ("digest", "labels"))
    return same_model and summary["settings"].items() <= other["settings"].items()


def _drop_outdated_scores(listed: Mapping[str, Summary], of_this_run: Mapping[str, Summary]) -> None:
    """A score stays only while its annotation is unchanged, and was read by the same rules as this run's."""
    stamps = AnnotationStamps()
    current = {name: stamps.current_scores(summary) for name, summary in listed.items()}
    rules = {scores["reference"]["rules"] for name, scores in current.items() if scores and name in of_this_run}
    for name, scores in current.items():
        if scores is None or (rules and scores["reference"]["rules"] not in rules):
            listed[name].pop("scores", None)


def _row(name: str, summary: Summary) -> dict[str, object]:
    measures = {key.replace(".", "_"): value for key, value in flattened(summary["classes"]).items()}
    dice = {}
    if scores := summary.get("scores"):
        dice["dice"] = "absent" if scores["dice"] is None else scores["dice"]
    return {
        "slide": name,
        "tissue_area_mm2": summary["tissue_area_mm2"],
        **measures,
        **summary["ratios"],
        **dice,
        **({"warning": " ".join(summary["warnings"])} if summary["warnings"] else {}),
        "path": summary["slide"]["path"],
    }


def _measures(summaries: Mapping[str, Summary]) -> Table:
    first = next(iter(summaries.values()))
    has_dice = any("scores" in summary for summary in summaries.values())
    styles = {"area_mm2": ".3f", "share_of_tissue": ".1%", "lesions": ",", "largest_long_axis_mm": ".2f"}
    columns = [each for name in first["classes"] for each in (f"{name} (mm²)", "of tissue", "Lesions", "Largest (mm)")]
    if first["ratios"]:
        columns.append("Tumour to stroma")
    if has_dice:
        columns.append("Dice")
    rows = []
    for name, summary in summaries.items():
        row = [name, figure(summary["tissue_area_mm2"])]
        for measures in summary["classes"].values():
            row += [figure(measures[key], style) for key, style in styles.items()]
        if first["ratios"]:
            row.append(figure(summary["ratios"]["tumour_to_stroma"]))
        if has_dice:
            row.append(figure(summary["scores"]["dice"]) if "scores" in summary else "")
        rows.append(row)
    note = (
        "A lesion is a connected part of a class, once cleaned up. Largest is the long axis of the one with most area."
    )
    return Table("Areas", note, ["Slide", "Tissue (mm²)", *columns], rows)


def _scores(scores: Summary) -> Table:
    figures = {"Mean Dice by slide": scores["dice_by_slide"]["mean"], "Pooled Dice": scores["pooled_dice"]}
    note = f"On the {scores['slides']} slides of this run."
    if challenge := scores.get("camelyon16"):
        figures |= {"Lesion FROC": challenge["froc"], "Slide AUC": challenge["slide_auc"]}
        note += f" Left out of the FROC, as in the challenge: {', '.join(challenge['excluded_from_froc']) or 'none'}."
    return Table(
        "Against the annotations", note, ["Metric", "Value"], [[name, figure(value)] for name, value in figures.items()]
    )


def _thumbnail(path: Path) -> str:
    with Image.open(path) as picture:
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        return data_url(picture)
