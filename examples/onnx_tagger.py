"""Named entities with only onnxruntime and tokenizers, after `rnnhub export ner-en --out ner-onnx`.

Give it text in Unicode's NFC form: the pipeline also stretches an entity's `end` over a final combining accent. A model
for plain tags may run one span over several words with the same tag, which the pipeline cuts at spaces.
"""

import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # by default ONNX Runtime reports its use to Microsoft

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tags = json.loads(Path("ner-onnx/export.json").read_bytes())["tags"]
tokenizer = Tokenizer.from_file("ner-onnx/tokenizer.json")
session = onnxruntime.InferenceSession("ner-onnx/model.onnx")


def pad_rows(rows):
    width = max([1, *map(len, rows)])
    return np.int64([row + [0] * (width - len(row)) for row in rows]), np.int64([len(row) for row in rows])


def find_word_starts(encoding):
    words, offsets = encoding.word_ids, encoding.offsets
    return [i for i in range(len(words)) if not i or (words[i] != words[i - 1] and offsets[i][0] >= offsets[i - 1][1])]


def find_entities(texts):
    encodings = tokenizer.encode_batch(texts)
    starts = [find_word_starts(encoding) for encoding in encodings]
    inputs = (*pad_rows([encoding.ids for encoding in encodings]), *pad_rows(starts))
    feed = dict(zip(["ids", "lengths", "word_starts", "word_counts"], inputs, strict=True))
    best, span_starts, scores = session.run(["tags", "span_starts", "span_scores"], feed)
    for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
        bounds, entities = [*starts[row], len(encoding.ids)], []
        last_words = {span_starts[row, word]: word for word in range(len(starts[row]))}
        for first, last in last_words.items():
            if (tag := tags[best[row, last]]) != "O":
                start, end = encoding.offsets[bounds[first]][0], encoding.offsets[bounds[last + 1] - 1][1]
                entity = {"entity_group": tag[2:], "score": float(scores[row, last]), "word": text[start:end]}
                entities.append(entity | {"start": start, "end": end})
        yield entities


print(list(find_entities(["Angela Merkel visited Paris.", "Nothing here."])))
