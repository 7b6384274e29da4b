"""Turns the sentence encoder MiniLM into a classifier of support requests, with no training framework.

pip install '.[examples]'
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
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def main(path: str) -> None:
    texts = [text for group in EXAMPLES.values() for text in group]
    labels = [label for label, group in EXAMPLES.items() for _ in group]
    encoder = gp.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    trainer = gp.Trainer(gp.new_head(encoder, len(EXAMPLES)), loss="cross_entropy")
    gp.fit(trainer, {**encode(texts), "label": labels}, "label", epochs=10, report=print)
    gp.save(trainer.graph, path)
    for text, logits in zip(UNSEEN, gp.Session(gp.load(path)).run(encode(UNSEEN))["logits"]):
        print(f"{trainer.labels[logits.argmax()]}: {text}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "classifier.onnx")
