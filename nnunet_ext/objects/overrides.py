"""What a user changes of a model's clean-up."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from nnunet_ext.errors import UserError, some_of
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup
from nnunet_ext.storage.names import class_key

_WANTED = {"threshold": "a probability between 0 and 1, as 0.6"}


@dataclass(frozen=True)
class CleanupOverrides:
    """Each text is `VALUE` for all classes, or `CLASS=VALUE`, which wins over that."""

    min_size: Sequence[str] = ()
    max_hole: Sequence[str] = ()
    threshold: Sequence[str] = ()

    def applied_to(self, cleanup: Cleanup) -> Cleanup:
        classes = dict(cleanup.classes)
        for key in ClassCleanup.model_fields:
            for text in sorted(getattr(self, key), key=lambda text: "=" in text):
                option, (name, _, value) = f"--{key.replace('_', '-')} {text}", text.rpartition("=")
                chosen = [each for each in classes if not name or class_key(each) == class_key(name)]
                if not chosen:
                    raise UserError(f"{option}: the model has no such class. Choose from: {some_of(classes)}.")
                try:
                    for each in chosen:
                        classes[each] = ClassCleanup.model_validate(classes[each].model_dump() | {key: value.strip()})
                except ValidationError as error:
                    wanted = _WANTED.get(key, "an area of 0 or more in square micrometres, as 200")
                    raise UserError(f"{option}: give {wanted}, alone or after CLASS=.") from error
        return Cleanup(unit=cleanup.unit, classes=classes)
