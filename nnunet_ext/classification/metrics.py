"""The DANet paper's metrics (section 4.1), with each class against the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from nnunet_ext.evaluation.bootstrap import bootstrap, estimates, of_class
from nnunet_ext.evaluation.overlap import Floats, ratio
from nnunet_ext.evaluation.ranking import areas_under_curve
from nnunet_ext.evaluation.summary import Summary, number

BY_CLASS = ("sensitivity", "specificity", "f_score", "auc")
RESAMPLED = ("accuracy", "auc")


@dataclass(frozen=True)
class Decisions:
    """The true and predicted classes of patches or of images. `probabilities` has a column for each class."""

    truth: NDArray[np.int64]
    predicted: NDArray[np.int64]
    probabilities: Floats

    def aucs(self) -> Floats:
        """Each class's AUC against the rest. NaN for a class that is absent or alone."""
        return self._aucs(np.ones((1, len(self.truth))))[:, 0]

    def _aucs(self, copies: Floats) -> Floats:
        by_class = enumerate(self.probabilities.T)
        return np.array([areas_under_curve(scores, self.truth == label, copies) for label, scores in by_class])

    def _by_class(self, copies: Floats) -> Floats:
        """The figures `BY_CLASS`, as (rows of `copies`, figures, classes)."""
        labels = np.arange(self.probabilities.shape[1])
        is_member, is_called = self.truth[:, None] == labels, self.predicted[:, None] == labels
        hits, actual, called = copies @ (is_member & is_called), copies @ is_member, copies @ is_called
        others = copies.sum(1, keepdims=True) - actual
        sensitivity, specificity = ratio(hits, actual), ratio(others - called + hits, others)
        return np.stack([sensitivity, specificity, ratio(2 * hits, actual + called), self._aucs(copies).T], axis=1)

    def resampled(self, copies: Floats) -> Floats:
        """The accuracy and the mean AUC for each row of `copies`, which says how often each decision counts."""
        accuracy = ratio(copies @ (self.truth == self.predicted), copies.sum(1))
        return np.column_stack([accuracy, self._aucs(copies).mean(0)])

    def summary(self, classes: Sequence[str]) -> Summary:
        """Every metric, by class and as the mean over the classes, which is absent if one of them has no value."""
        confusion = metrics.confusion_matrix(self.truth, self.predicted, labels=range(len(classes)))
        actual, total = confusion.sum(1), confusion.sum()
        figures = dict(zip(BY_CLASS, self._by_class(np.ones((1, total)))[0], strict=True))
        return {
            "count": int(total),
            "accuracy": float(confusion.trace() / total),
            **{key: number(each.mean()) for key, each in figures.items()},
            "classes": {
                name: {"count": int(actual[label])} | {key: number(each[label]) for key, each in figures.items()}
                for label, name in enumerate(classes)
            },
            "confusion": confusion.tolist(),
        }

    def intervals(self, groups: Sequence[str]) -> dict[str, list[float]]:
        """95% intervals of accuracy and mean AUC from resampling whole groups, if there are enough of them."""
        names, group_of = np.unique(groups, return_inverse=True)
        bounds = bootstrap(len(names), lambda draws: self.resampled(draws[:, group_of]))
        return {key: each.tolist() for key, each in zip(RESAMPLED, bounds, strict=True) if not np.isnan(each[0])}

    def class_intervals(self, groups: Sequence[str], classes: Sequence[str]) -> Summary:
        """Each class's figures with their intervals, and the number of `groups` that have the class."""
        names, group_of = np.unique(groups, return_inverse=True)
        keys = [f"{key} of {name}" for key in BY_CLASS for name in classes]
        found = estimates(keys, len(names), lambda draws: self._by_class(draws[:, group_of]).reshape(len(draws), -1))
        having = {name: len(set(group_of[self.truth == label])) for label, name in enumerate(classes)}
        return {name: {"groups": count} | of_class(found, BY_CLASS, name, count) for name, count in having.items()}
