"""Turns the sentence encoder MiniLM into a classifier of support requests, with no training framework.

pip install huggingface-hub 'tokenizers>=1'
python examples/finetune_minilm.py classifier.onnx
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphport as gp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EXAMPLES = {
    "billing": ["I was charged twice", "Please refund my payment", "Where is my invoice?", "The price went up"],
    "delivery": ["My parcel has not arrived", "The box came damaged", "Can you ship abroad?", "The courier is late"],
    "account": ["I forgot my password", "I cannot log in", "Change my email address", "Delete my profile"],
}
UNSEEN = ["You took too much money from my card", "When will the package get here?", "My login is blocked"]


def encode(texts: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)])
    ids = ids[:, ids.any(0)]  # it pads all texts to 128 tokens
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def with_head(encoder: gp.Graph, classes: int) -> gp.Graph:
    """Adds a dense layer on the first token's state."""
    with gp.extend(encoder) as builder:
        first = builder.tensor("last_hidden_state")[:, 0]
        w = builder.weight("head.weight", np.random.default_rng(0).normal(0, 0.02, (384, classes)).astype("float32"))
        return builder.build({"logits": first @ w + builder.weight("head.bias", np.zeros(classes, "float32"))})


def main(path: str) -> None:
    texts, labels = zip(*((text, label) for label, group in enumerate(EXAMPLES.values()) for text in group))
    model = with_head(gp.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")), len(EXAMPLES))
    trainer = gp.Trainer(model, loss="cross_entropy", optimizer="adamw", lr=1e-4)
    gp.fit(trainer, {**encode(list(texts)), "label": labels}, "label", epochs=10, batch_size=12, report=print)
    gp.save(trainer.graph, path)
    for text, logits in zip(UNSEEN, gp.Session(gp.load(path)).run(encode(UNSEEN))["logits"]):
        print(f"{list(EXAMPLES)[logits.argmax()]}: {text}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "classifier.onnx")
