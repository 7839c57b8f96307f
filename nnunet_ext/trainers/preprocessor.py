"""Stores nnU-Net's preprocessed cases faster, in files that it reads as its own."""

from typing import Any

import blosc2
import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2


class HistologyPreprocessor(DefaultPreprocessor):
    """nnU-Net's cases, compressed with Zstandard. Its own codec takes five times as long, and saves 5% of the disk."""

    def run_case_save(
        self, stem: str, images: list[str], labels: str, plans: Any, configuration: Any, dataset_json: Any
    ) -> None:
        data, seg, properties = self.run_case(images, labels, plans, configuration, dataset_json)
        data, seg = data.astype(np.float32, copy=False), seg.astype(np.int16)
        (blocks, chunks), (blocks_seg, chunks_seg) = (
            comp_blosc2_params(each.shape, tuple(configuration.patch_size), each.itemsize) for each in (data, seg)
        )
        nnUNetDatasetBlosc2.save_case(
            data, seg, properties, stem, chunks, blocks, chunks_seg, blocks_seg, clevel=1, codec=blosc2.Codec.ZSTD
        )
