"""A pretrained family: the first two layers of all-MiniLM-L6-v2, with a new head."""

import functools

import keras
import keras_hub
import numpy as np
from tokenizers import Tokenizer

from suite.data import sentences

_NAME = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS, _LAYERS = 12, 2


@functools.cache
def _tokenized():
    """Return the token ids in use, the sentences as places among them, and labels."""
    tokenizer, (texts, labels) = Tokenizer.from_pretrained(_NAME), sentences()
    ids = np.zeros((len(texts), _TOKENS), "int32")
    for row, text in zip(ids, texts, strict=True):
        tokens = tokenizer.encode(text).ids[:_TOKENS]
        row[: len(tokens)] = tokens
    used, places = np.unique(np.r_[0, ids.ravel()], return_inverse=True)
    return used, places[1:].reshape(ids.shape).astype("int32"), labels


def load():
    return _tokenized()[1:]


def build(ids):
    """Keep only the words in use and the first layers, so that a CPU can train it."""
    used = _tokenized()[0]
    whole = keras_hub.models.BertBackbone.from_preset(f"hf://{_NAME}")
    smaller = {"num_layers": _LAYERS, "vocabulary_size": len(used)}
    base = keras_hub.models.BertBackbone.from_config(whole.get_config() | smaller)
    for layer in base.layers:
        weights = whole.get_layer(layer.name).get_weights() if layer.weights else []
        is_table = layer.name == "token_embedding"
        layer.set_weights([weights[0][used]] if is_table else weights)
    inputs = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": ids > 0}
    mean = keras.layers.GlobalAveragePooling1D()(base(inputs)["sequence_output"])
    return keras.layers.Dense(4)(mean)
