"""Tiny transformer teachers built at test time, and helpers that distill them quickly."""

import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

import rnnhub
from rnnhub.workflows.plan import build_plan
from tests.helpers import CUES, FILLERS, TINY_SETTINGS, make_reviews, make_sentences

LABELS = ["POSITIVE", "NEGATIVE", "NEUTRAL"]  # order and case differ from the data's labels
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
POSITIONS = 48
QUICK_SETTINGS = TINY_SETTINGS | {"distill.copies": 2, "data.batch_size": 32, "trainer.max_epochs": 1, "logger": "none"}
WORDS = [*FILLERS, *(cue for cues in CUES.values() for cue in cues), "Ada", "Bo", "Lin", "Os", "New", "York", "van"]

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="rnnhub-private-")


def build_wordpiece_tokenizer():
    """Return a cased tokenizer that splits most names into several tokens."""
    letters = [*string.ascii_letters, *string.digits, "ü"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, "##lo", *letters, *"'!?", *(f"##{x}" for x in letters)]
    backend = tokenizers.Tokenizer(models.WordPiece({token: i for i, token in enumerate(dict.fromkeys(tokens))}))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return backend


def build_bpe_tokenizer():
    """Return a RoBERTa-style tokenizer: tokens include the leading space, and one character may be several tokens."""
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    texts = [text for text, _ in make_reviews(60)]
    backend.train_from_iterator(texts, 400, special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]"], show_progress=False)
    backend.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizers.Tokenizer.from_str(backend.to_str())


def save_transformer(directory, architecture, labels=LABELS, backend=None, make_training_batch=None, **settings):
    """Save a teacher in `directory`. Its weights are random unless `make_training_batch` is given."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend or build_wordpiece_tokenizer(), pad_token="[PAD]", unk_token="[UNK]"
    )
    model_class = getattr(transformers, architecture)
    settings = SIZES | {"max_position_embeddings": POSITIONS, "initializer_range": 0.1, "pad_token_id": 0} | settings
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = model_class(
            model_class.config_class(vocab_size=len(tokenizer), id2label=dict(enumerate(labels)), **settings)
        )
        if make_training_batch:
            batch, optimizer = make_training_batch(tokenizer), torch.optim.Adam(network.eval().parameters(), 0.01)
            for _ in range(40):
                optimizer.zero_grad()
                network(**batch).loss.backward()
                optimizer.step()
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    return directory


def _make_review_batch(tokenizer):
    texts, labels = zip(*make_reviews(90, 7), strict=True)
    label_ids = torch.tensor([LABELS.index(label.upper()) for label in labels])
    return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": label_ids}


def _make_sentence_batch(tokenizer):
    """By convention, tokens that start with ## have no label, so the teacher's output for them is untrained."""
    words, tags = zip(*make_sentences(48, 7), strict=True)
    batch = tokenizer(list(words), is_split_into_words=True, padding=True, return_tensors="pt")
    label_ids = torch.full_like(batch["input_ids"], -100)
    for row, row_tags in enumerate(tags):
        for word, tag in enumerate(row_tags):
            for index in range(*(pieces := batch.word_to_tokens(row, word))):
                if not batch.tokens(row)[index].startswith("##"):
                    label_ids[row, index] = TAGS.index(tag if index == pieces.start else tag.replace("B-", "I-"))
    return {**batch, "labels": label_ids}


def add_pooling_config(directory, pooling="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    """Add the module and pooling configs that sentence-transformers saves with a model."""
    module_configs = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in modules]
    (directory / "modules.json").write_text(json.dumps(module_configs))
    (directory / "Pooling").mkdir(exist_ok=True)
    flags = {f"pooling_mode_{name}": name == pooling for name in ("mean_tokens", "cls_token", "max_tokens")}
    (directory / "Pooling" / "config.json").write_text(json.dumps(flags))
    return directory


@functools.cache
def get_transformer_directory(task):
    """Return a teacher directory shared by all tests. The classifier and the tagger are trained."""
    directory = Path(_TEMPORARY_DIRECTORY.name) / f"bert-{task}"
    if task == "embedding":
        return add_pooling_config(save_transformer(directory, "BertModel"))
    if task == "tagging":
        return save_transformer(directory, "BertForTokenClassification", TAGS, make_training_batch=_make_sentence_batch)
    return save_transformer(directory, "BertForSequenceClassification", make_training_batch=_make_review_batch)


def copy_with_config(task, directory, **config):
    """Copy the teacher of `task` to `directory`, and update its config.json with `config`."""
    path = shutil.copytree(get_transformer_directory(task), directory) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | config))
    return directory


def make_texts(task, row_count, seed=0):
    if task == "tagging":
        return [" ".join(words) for words, _ in make_sentences(row_count, seed)]
    return [text for text, _ in make_reviews(row_count, seed)]


def run_distillation(teacher, data, output_directory, **settings):
    return rnnhub.distill(teacher, data, output_directory, QUICK_SETTINGS | settings)


def plan_distillation(teacher, source, **settings):
    """Return the initialized student module and its data module."""
    job = build_plan({"teacher": str(teacher), "data": {"source": source}}, QUICK_SETTINGS | settings)
    job.module.build_model(job.data)
    return job.module, job.data
