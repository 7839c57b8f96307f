"""How sure a model is of each pixel, from logits of (outputs, height, width) in numpy or torch."""

from nnunet_ext.inference.arrays import Array, in_bytes, library_of
from nnunet_ext.models.card import ModelCard
from nnunet_ext.slides.tile_store import LOG_ODDS_STEP

# Beyond it `exp` overflows, or gives numbers so small that a CPU is slow on them.
_MAX_EXPONENT = 60
_MIN_PROBABILITY = 1e-7


def probabilities_of(logits: Array, card: ModelCard) -> Array:
    """The probability of each of `card.class_outputs`. A class's includes its border's."""
    if card.region_labels:
        return _sigmoid(logits)
    weights, classes = _exp(logits - library_of(logits).amax(logits, 0)), len(card.classes)
    if card.has_borders:
        weights[1:classes] += weights[classes:]
    return weights[:classes] / weights[:classes].sum(0)


def log_odds_and_peak(logits: Array, outputs: Array, card: ModelCard) -> tuple[Array, Array]:
    """The log-odds of the class in each pixel's `outputs`, and the highest probability that any class has anywhere."""
    library = library_of(logits)
    if not card.region_labels and len(card.classes) == 2:
        # One class needs no softmax.
        leads = logits[1:] - logits[0]
        log_odds = library.log(_exp(leads).sum(0)) if card.has_borders else leads[0]
        return log_odds, _sigmoid(log_odds.max())
    probabilities, first = probabilities_of(logits, card), 0 if card.region_labels else 1
    own = probabilities[first]
    for output in range(first + 1, len(probabilities)):
        own = library.where(outputs == output, probabilities[output], own)
    own = own.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return library.log(own / (1 - own)), probabilities[first:].max()


def encode_log_odds(log_odds: Array) -> Array:
    """Log-odds as they are stored: in steps of `LOG_ODDS_STEP` around 128."""
    steps = log_odds * (1 / LOG_ODDS_STEP)
    steps += 128
    return in_bytes(steps)


def _exp(values: Array) -> Array:
    return library_of(values).exp(values.clip(-_MAX_EXPONENT, _MAX_EXPONENT))


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + _exp(-logits))
