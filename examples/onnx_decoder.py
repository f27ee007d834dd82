"""Greedy translation without torch, after `rnnhub export translate-de-en --out translate-onnx --int8`.

For a beam, give each source several neighbouring rows of `tokens` and of the state.
"""

import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # by default ONNX Runtime reports its use to Microsoft

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

metadata = json.loads(Path("translate-onnx/export.json").read_bytes())
tokenizer = Tokenizer.from_file("translate-onnx/tokenizer.json")
start, step = (onnxruntime.InferenceSession(f"translate-onnx/{name}.onnx") for name in ("start", "step"))


def translate_sentence(sentence):
    ids = [*tokenizer.encode(" " + " ".join(sentence.split())).ids, metadata["end_token"]]
    first = start.run(None, {"ids": np.int64([ids]), "lengths": np.int64([len(ids)])})
    feed, generated = (
        dict(zip(metadata["graphs"]["start.onnx"]["outputs"], first, strict=True)),
        [metadata["end_token"]],
    )
    for _ in range(metadata["max_length"]):
        logits, feed["h"], feed["c"] = step.run(None, feed | {"tokens": np.int64(generated[-1:])})
        logits[0, metadata["unknown_token"]] = -np.inf
        if (token := int(logits.argmax())) == metadata["end_token"]:
            break
        generated.append(token)
    return tokenizer.decode(generated[1:]).strip()


print(translate_sentence("Ein Mann fährt mit dem Fahrrad über eine Brücke."))
