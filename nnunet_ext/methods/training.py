"""Describes a network and its training, from the plans that built it and the log in its checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nnunet_ext.methods.references import ENCODERS, NETWORKS, NNUNET, OPTUNA
from nnunet_ext.methods.wording import counted, counted_range, listed, named, paragraph, pixels
from nnunet_ext.models.fold_history import EpochFacts, FoldHistory
from nnunet_ext.recipes.schema import Loss, Recipe, SegmentationAugmentation

_WITH_PRETRAINED_ENCODER = ("PretrainedNet", "DinoUNet", "DinoNestedUNet")
_WITH_SEVERAL_OUTPUTS = ("PlainConvUNet", "WNet")
_STOCK_TRAINER = "nnUNetTrainerStock"
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}
_SCHEDULES = {"cosine": "fell along a cosine", "polynomial": "fell polynomially", "constant": "stayed constant"}


@dataclass(frozen=True)
class Training:
    """The training of a model's `folds`."""

    folds: Sequence[FoldHistory]

    @property
    def recipe(self) -> Recipe | None:
        return self.folds[0].recipe

    @property
    def _network(self) -> str:
        return str(self.folds[0].architecture["network_class_name"]).rpartition(".")[2]

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(self.folds[0].architecture["arch_kwargs"])

    def text(self) -> str:
        """A paragraph on the network, the steps, the settings, the hardware and the versions."""
        parts = (self._about_network(), self._about_steps(), self._about_settings(), self._about_machine())
        return paragraph(sentence for part in parts for sentence in part)

    def terms(self) -> list[str]:
        """The terms of the pretrained weights that the model holds, if it holds any."""
        if self._network not in _WITH_PRETRAINED_ENCODER:
            return []
        # It brings timm, which takes seconds.
        from nnunet_ext.networks.encoders.catalogue import terms_of_weights

        terms = "" if self._arguments.get("encoder_repository") else terms_of_weights(self._arguments["encoder"])
        if terms and self._arguments.get("encoder_weights"):
            terms += ", if the file that it began with held the published weights"
        return [f"The pretrained encoder, {self._encoder_name}: {terms or 'its terms are not recorded'}."]

    @property
    def _encoder_name(self) -> str:
        return str(self._arguments.get("encoder_repository") or self._arguments["encoder"])

    def _about_network(self) -> Iterator[str]:
        arguments, millions = self._arguments, self.folds[0].parameters / 1e6
        if self._network == "PretrainedNet":
            name = "a pretrained encoder under a light pyramid decoder"
        elif self._network in NETWORKS:
            name = "{} {}, as nnunet-ext implements it".format(*NETWORKS[self._network])
        else:
            has_batch_norm = "BatchNorm" in str(arguments.get("norm_op"))
            name = f"the U-Net that nnU-Net planned ({self._network}{', with BatchNorm' if has_batch_norm else ''})"
        yield f"The network was {name}, with {float(f'{millions:.3g}'):,g} million parameters."
        if self._network in _WITH_PRETRAINED_ENCODER:
            yield self._about_encoder()
        elif "encoder" in arguments:
            yield f"Its encoder, {arguments['encoder']}, was not pretrained."
        if arguments.get("scale", 1) > 1:
            yield f"The network shrank each image by a factor of {arguments['scale']}."
        if arguments.get("enlargement", 1) > 1:
            yield f"The network enlarged each image by a factor of {arguments['enlargement']:g}."
        if arguments.get("types"):
            yield "Shape and type had separate outputs."
        if arguments.get("depth"):
            yield "A further output learnt each pixel's depth in its object."

    def _about_encoder(self) -> str:
        arguments = self._arguments
        is_from_timm = not (arguments.get("encoder_weights") or arguments.get("encoder_repository"))
        works = [f" {work}" for part, work in ENCODERS.items() if is_from_timm and part in arguments["encoder"]]
        weights = "weights from a local file" if arguments.get("encoder_weights") else "its published weights"
        began = "had once begun" if self.recipe and self.recipe.start_from else "began"
        if arguments.get("frozen"):
            use = "was frozen"
        else:
            use = (
                f"learnt at {self.recipe.optimizer.encoder_rate:g} times the learning rate" if self.recipe else "learnt"
            )
            if arguments.get("frozen_stride") and not self._has_vit():
                use += f", except for its stages up to a stride of {arguments['frozen_stride']}, which were frozen"
        return f"The encoder, {self._encoder_name}{''.join(works[:1])}, {began} with {weights} and {use}."

    def _has_vit(self) -> bool:
        from nnunet_ext.networks.encoders.catalogue import encoder_spec

        return encoder_spec(self._arguments["encoder"]).is_vit

    def _about_steps(self) -> Iterator[str]:
        folds, recipe = self.folds, self.recipe
        names = [fold.name for fold in folds]
        who = "One network, with no fold held out," if names == ["all"] else named("Fold", names)
        length = counted_range((len(fold.epochs) for fold in folds), "epoch")
        steps = [fold.steps for fold in folds if fold.steps is not None]
        if len(steps) == len(folds):
            length += f" with {counted_range(steps, 'step')} in all"
        sizes = [fold.batch_size for fold in folds if fold.batch_size]
        batches = f"{counted_range(sizes, 'crop') if sizes else 'crops'} of {pixels(folds[0].patch_size)}"
        trained = "each trained" if len(folds) > 1 else "trained"
        yield f"{who} {trained} in the nnU-Net framework {NNUNET} for {length}, on batches of {batches}."
        if len(steps) < len(folds):
            yield "The number of steps was not recorded."
        if recipe and recipe.minutes:
            yield f"The length of an epoch followed from a budget of {recipe.minutes:g} minutes a fold."
        if recipe and recipe.early_stopping:
            yield f"Training ended at the latest after {counted(recipe.early_stopping, 'epoch')} without a better Dice."
        if recipe and recipe.final_weights == "best":
            yield "The weights of the epoch with the best Dice on the held-out fold were kept, which raises its score."
        else:
            yield "The weights of the last epoch were kept."

    def _about_settings(self) -> Iterator[str]:
        recipe = self.recipe
        trainer, loss = self.folds[0].trainer, self.folds[0].loss
        if recipe is None or loss is None or trainer == _STOCK_TRAINER:
            owner = "nnU-Net's default trainer" if recipe else f"the trainer {trainer}"
            yield f"The loss, optimiser and augmentation were those of {owner}."
            return
        yield self._about_loss(loss)
        optimizer, schedule = recipe.optimizer, recipe.schedule
        momentum = f", Nesterov momentum of {optimizer.momentum:g}" if optimizer.name == "sgd" else ""
        course = _SCHEDULES[schedule.name]
        if schedule.minimum_learning_rate and schedule.name != "constant":
            course += f" to {schedule.minimum_learning_rate:g}"
        if schedule.warm_up:
            course += f", after a warm-up over {100 * schedule.warm_up:g}% of the training"
        yield (
            f"The optimiser was {_OPTIMIZERS[optimizer.name]}, with a weight decay of {optimizer.weight_decay:g}"
            f"{momentum} and a learning rate of {optimizer.learning_rate:.3g} that {course}."
        )
        changes = _augmentations(recipe.augmentation)
        yield f"Crops were augmented with {listed(changes)}." if changes else "Crops were not augmented."
        yield f"The seed was {recipe.seed}."
        if recipe.tuned_on:
            yield f"The learning rate and loss weights were searched with Optuna {OPTUNA}, on {recipe.tuned_on}."

    def _about_loss(self, loss: Loss) -> str:
        weight = "" if loss.foreground_weight == "auto" else f"a foreground weight of {loss.foreground_weight:.3g}"
        weight = weight or "a foreground weight that followed from the labels"
        if loss.name == "htnet":
            name = f"HT-Net's, with {weight} and weights of {loss.head_weight:.3g} for the head"
            name += f" and {loss.tail_weight:.3g} for the tail"
        elif loss.name == "weighted_ce":
            name = f"cross-entropy with {weight}"
        else:
            name = "binary cross-entropy" if self._arguments.get("single_logit") else "cross-entropy"
            if loss.dice_weight:
                name += (
                    " plus a Dice loss" if loss.dice_weight == 1 else f" plus {loss.dice_weight:.3g} times a Dice loss"
                )
        if loss.deep_supervision and self._network in _WITH_SEVERAL_OUTPUTS:
            name += ", with deep supervision"
        if loss.consistency not in (0, "auto"):
            name += f", and pixels without a label had a consistency loss of weight {loss.consistency:g}"
        return f"The loss was {name}."

    def _about_machine(self) -> Iterator[str]:
        minutes = sum(fold.seconds for fold in self.folds) / len(self.folds) / 60
        time = f"{minutes:,.0f}" if minutes >= 10 else f"{minutes:.2g}"
        epochs = [epoch for fold in self.folds for epoch in fold.epochs]
        took = f"A fold took {time} minutes{' on average' if len(self.folds) > 1 else ''}"
        yield f"{took}, on {listed(map(_about_hardware, epochs))}."
        if software := [about_versions(epoch.versions) for epoch in epochs if epoch.versions]:
            yield f"Training used {listed(software, 'and also')}."


def _about_hardware(epoch: EpochFacts) -> str:
    if not epoch.hardware:
        return "hardware that was not recorded"
    kind, _, model = epoch.hardware.partition(" ")
    devices = counted(epoch.devices, kind) if epoch.devices else f"several {kind}s"
    threads = f"with {counted(epoch.threads, 'thread')}" if epoch.threads else ""
    precision = f"in {epoch.precision}" if epoch.precision else ""
    return paragraph([f"a {kind}" if epoch.devices == 1 else devices, model, threads, precision])


def about_versions(versions: dict[str, str]) -> str:
    """Packages with their versions, for a sentence."""
    return listed(f"{package} {number}" for package, number in versions.items())


def _augmentations(settings: SegmentationAugmentation) -> list[str]:
    zooms = settings.zoom_probability and settings.zoom > 1
    stretches = settings.zoom_probability and settings.aspect > 1
    turns = settings.rotate and settings.free_rotation_probability
    colours = {name: getattr(settings, name) for name in ("brightness", "contrast", "saturation", "hue")}
    jittered = [name for name, amount in colours.items() if amount and settings.colour_probability]
    is_used = {
        "flips": settings.flip,
        "free rotations" if turns else "right-angle rotations": settings.rotate,
        f"zooms by up to {settings.zoom:g} times": zooms,
        "changes of aspect": stretches,
        "elastic warps": settings.elastic and (zooms or stretches or turns),
        "stain jitter": settings.stain and settings.stain_probability,
        f"colour jitter ({', '.join(jittered)})": jittered,
        "blur": settings.blur_probability,
        "sharpening": settings.sharpen_probability,
        "noise": settings.noise_probability,
        "JPEG compression": settings.jpeg_probability,
    }
    return [name for name, used in is_used.items() if used]
