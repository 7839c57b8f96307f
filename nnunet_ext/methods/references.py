"""The works that a text may cite, and the terms of public data. `docs/credits.md` lists the same for readers."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """A publication. Running text has its `label`, and the list of references its `reference`."""

    label: str
    reference: str

    def __str__(self) -> str:
        return f"({self.label})"


@dataclass(frozen=True)
class PublicCohort:
    """A cohort that has a converter of its own."""

    name: str
    terms: str
    work: Work | None = None


NNUNET = Work(
    "Isensee et al., 2021",
    "Isensee F, Jaeger PF, Kohl SA, Petersen J, Maier-Hein KH. nnU-Net: a self-configuring method for deep "
    "learning-based biomedical image segmentation. Nature Methods 18, 203-211 (2021).",
)
OPTUNA = Work(
    "Akiba et al., 2019",
    "Akiba T, Sano S, Yanase T, Ohta T, Koyama M. Optuna: A Next-generation Hyperparameter Optimization Framework. "
    "KDD (2019).",
)
GLAS = Work(
    "Sirinukunwattana et al., 2017",
    "Sirinukunwattana K, et al. Gland segmentation in colon histology images: the GlaS challenge contest. "
    "Medical Image Analysis 35, 489-502 (2017).",
)
MONUSEG = Work(
    "Kumar et al., 2017",
    "Kumar N, et al. A dataset and a technique for generalized nuclear segmentation for computational pathology. "
    "IEEE TMI 36, 1550-1560 (2017).",
)
HOVER_NET = Work(
    "Graham et al., 2019",
    "Graham S, Vu QD, Raza SEA, et al. Hover-Net: Simultaneous segmentation and classification of nuclei in "
    "multi-tissue histology images. Medical Image Analysis 58, 101563 (2019).",
)
_EBHI = Work(
    "Shi et al., 2023",
    "Shi L, Li X, Hu W, et al. EBHI-Seg: A novel enteroscope biopsy histopathological hematoxylin and eosin image "
    "dataset for image segmentation tasks. Frontiers in Medicine 10, 1114673 (2023).",
)
_CAMELYON16 = Work(
    "Ehteshami Bejnordi et al., 2017",
    "Ehteshami Bejnordi B, et al. Diagnostic assessment of deep learning algorithms for detection of lymph node "
    "metastases in women with breast cancer. JAMA 318, 2199-2210 (2017).",
)
_UNET_PLUS_PLUS = Work(
    "Zhou et al., 2018",
    "Zhou Z, Rahman Siddiquee MM, Tajbakhsh N, Liang J. UNet++: A Nested U-Net Architecture for Medical Image "
    "Segmentation. Deep Learning in Medical Image Analysis and Multimodal Learning for Clinical Decision Support, "
    "3-11 (2018).",
)

# By the name of the network's class: what a text calls it, and its paper.
NETWORKS = {
    "HTNet": (
        "HT-Net",
        Work(
            "the HT-Net paper",
            "HT-Net: A Task-Specific Dual-Branch Network for Tumor Segmentation in Histopathological Images.",
        ),
    ),
    "DinoNestedUNet": (
        "Dino-NestedUNet",
        Work(
            "Wang et al., 2026",
            "Wang T, Su Z, Akbar AR, et al. Dino-NestedUNet: Unlocking Foundation Vision Encoders for Pathology Tumor "
            "Bulk Segmentation via Dense Decoding. arXiv:2605.00894.",
        ),
    ),
    "DinoUNet": (
        "Dino U-Net",
        Work(
            "Gao et al., 2025",
            "Gao Y, Li H, Yuan F, Wang X, Gao X. Dino U-Net: Exploiting High-Fidelity Dense Features from Foundation "
            "Models for Medical Image Segmentation. arXiv:2508.20909.",
        ),
    ),
    "WNet": (
        "nnWNet",
        Work(
            "Zhou et al., 2025",
            "Zhou Y, Li L, Lu L, Xu M. nnWNet: Rethinking the Use of Transformers in Biomedical Image Segmentation "
            "and Calling for a Unified Evaluation Benchmark. CVPR, 20852-20862 (2025).",
        ),
    ),
    "UCTransNet": (
        "UCTransNet",
        Work(
            "Wang et al., 2022",
            "Wang H, Cao P, Wang J, Zaiane OR. UCTransNet: Rethinking the Skip Connections in U-Net from a "
            "Channel-Wise Perspective with Transformer. AAAI 36(3), 2441-2449 (2022).",
        ),
    ),
    "VMUNet": (
        "VM-UNet",
        Work(
            "Ruan et al., 2024",
            "Ruan J, Li J, Xiang S. VM-UNet: Vision Mamba UNet for Medical Image Segmentation. arXiv:2402.02491.",
        ),
    ),
    "UNetPlusPlus": ("UNet++", _UNET_PLUS_PLUS),
    "NestedUNet": ("UNet++ with plain convolutions", _UNET_PLUS_PLUS),
    "DeepLabV3Plus": (
        "DeepLabV3+",
        Work(
            "Chen et al., 2018",
            "Chen LC, Zhu Y, Papandreou G, Schroff F, Adam H. Encoder-Decoder with Atrous Separable Convolution for "
            "Semantic Image Segmentation. ECCV (2018).",
        ),
    ),
}
# By a part of the encoder's name in timm. The first that fits is cited.
ENCODERS = {
    "dinov3": Work("Siméoni et al., 2025", "Siméoni O, Vo HV, Seitzer M, et al. DINOv3. arXiv:2508.10104."),
    "dinov2.lvd142m": Work(
        "Oquab et al., 2023",
        "Oquab M, Darcet T, Moutakanni T, et al. DINOv2: Learning Robust Visual Features without Supervision. "
        "arXiv:2304.07193.",
    ),
    "convnext_": Work("Liu et al., 2022", "Liu Z, Mao H, Wu CY, et al. A ConvNet for the 2020s. CVPR (2022)."),
    "mobilenetv4": Work(
        "Qin et al., 2024",
        "Qin D, Leichner C, Delakis M, et al. MobileNetV4: Universal Models for the Mobile Ecosystem. "
        "arXiv:2404.10518.",
    ),
}
_AS_GIVEN = "the terms under which it was provided"
# By the converter's name.
COHORTS = {
    "glas": PublicCohort("GlaS", "research use only", GLAS),
    "monuseg": PublicCohort("MoNuSeg", "CC BY-NC-SA 4.0", MONUSEG),
    "ebhi": PublicCohort("EBHI-Seg", "CC BY 4.0", _EBHI),
    "camelyon16": PublicCohort("Camelyon16", "CC0", _CAMELYON16),
    "tiger": PublicCohort("TIGER", _AS_GIVEN),
    "chtn": PublicCohort("CHTN", _AS_GIVEN),
    "osu": PublicCohort("OSU", _AS_GIVEN),
}
WORKS = frozenset(
    [NNUNET, OPTUNA, HOVER_NET, *ENCODERS.values(), *(work for _, work in NETWORKS.values())]
    + [cohort.work for cohort in COHORTS.values() if cohort.work]
)


def references_in(paragraphs: Iterable[str]) -> list[str]:
    """The references of the works that the paragraphs cite, in alphabetical order."""
    text = " ".join(paragraphs)
    return sorted(work.reference for work in WORKS if str(work) in text)
