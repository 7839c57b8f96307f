"""A trainer in two processes, as `nnUNetv2_train -num_gpus 2` starts it, but on the CPU."""

import os
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.nn.parallel import DistributedDataParallel

from tests.workspace import checkpoint, load, same_weights

_wrap = DistributedDataParallel.__init__


def wrap_on_the_cpu(self, network, device_ids):
    _wrap(self, network)


def train_as_one_of_two(rank, workspace):
    torch.set_num_threads(1)
    os.environ.update(workspace.variables)
    dist.init_process_group("gloo", init_method=f"file://{workspace.root / 'rendezvous'}", rank=rank, world_size=2)
    # Under DDP, nnU-Net assumes CUDA in three places: its device, the wrapper's device and SyncBatchNorm.
    trainer = workspace.trainer()
    trainer.device, trainer.grad_scaler = torch.device("cpu"), None
    batches, labelled = [], []
    train_step, validation_step = trainer.train_step, trainer.validation_step

    def recorded_train_step(batch):
        batches.append(batch["data"].clone())
        return train_step(batch)

    def recorded_validation_step(batch):
        counts = validation_step(batch)
        labelled.append(int(counts["confusion"][1].sum()))
        return counts

    trainer.train_step, trainer.validation_step = recorded_train_step, recorded_validation_step
    with (
        mock.patch.object(DistributedDataParallel, "__init__", wrap_on_the_cpu),
        mock.patch("torch.nn.SyncBatchNorm.convert_sync_batchnorm", lambda network: network),
    ):
        trainer.run_training()
    trainer.perform_actual_validation()
    parameters = {name: value.detach() for name, value in trainer.bare_network().named_parameters()}
    torch.save((parameters, torch.stack(batches), sum(labelled)), workspace.root / f"rank{rank}.pth")
    dist.destroy_process_group()


def test_two_processes_share_each_batch_and_end_with_one_model(prepared, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    prepared.plan("htnet", "network.width=4", "batch_size=4", "validation_iterations=100")
    torch.multiprocessing.spawn(train_as_one_of_two, args=(prepared,), nprocs=2)

    parameters, batches, labelled = zip(
        *(checkpoint(prepared.root / f"rank{rank}.pth") for rank in (0, 1)), strict=True
    )
    assert same_weights(*parameters)
    # Two epochs of two steps, each with half of a batch of four.
    assert batches[0].shape[:2] == batches[1].shape[:2] == (4, 2)
    assert not torch.allclose(*batches, atol=0.1)
    held_out = prepared.folds()[0]["val"]
    in_labels = sum(np.sum(Image.open(prepared.raw() / "labelsTr" / f"{case}.png")) for case in held_out)
    assert sum(labelled) == pytest.approx(2 * in_labels)

    fold = prepared.model("nnUNetTrainerHTNet", "tiny") / "fold_0"
    saved = checkpoint(fold / "checkpoint_final.pth")["network_weights"]
    assert same_weights({name: saved[name] for name in parameters[0]}, parameters[0])
    assert len(load(fold / "validation" / "summary.json")["metric_per_case"]) == len(held_out)
