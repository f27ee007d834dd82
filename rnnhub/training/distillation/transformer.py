"""A transformers classifier or tagger, or a sentence-transformers encoder, as a teacher."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.formats.files import summarize_error
from rnnhub.data.formats.word_vectors import project_on_principal_components
from rnnhub.data.loading.batching import compute_batch_bounds
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.data.split_source import hash_files
from rnnhub.hub.resolve import get_public_name
from rnnhub.kernels.dispatch import is_cpu_bfloat16_supported
from rnnhub.text.tokenizer import Tokenizer, replace_surrogates
from rnnhub.training.distillation.teacher import ForwardOutput, Teacher
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerFast

CLASSIFIER, TAGGER, ENCODER = "text-classification", "token-classification", "feature-extraction"
_HEAD_SUFFIXES = {CLASSIFIER: "ForSequenceClassification", TAGGER: "ForTokenClassification", ENCODER: ""}
_POOLING_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}
_SUPPORTED_TEACHERS = "A teacher is a text classifier, a token classifier or a sentence-transformers encoder."
_REMOTE_CODE_REASON = "it requires remote code (trust_remote_code), which is never executed"
# A config.json may name a repository of kernels under these keys, which transformers would download and run.
_BUILT_IN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
MAX_LENGTH, MAX_BATCH_SIZE, MAX_BATCH_TOKENS, BENCHMARK_BATCH_SIZE = 512, 256, 2048, 32
HINT_DEPTH = 0.75  # as a fraction of the layers; above it, a fine-tuned model's states encode little but the label


class TransformerTeacher(Teacher):
    """A teacher that runs a transformers model, without executing any code from its repository."""

    def __init__(self, name: str, directory: Path) -> None:
        """Read and validate the config.json in `directory`. The weights are loaded on first use."""
        self.name, self.directory, self._source, self._options = get_public_name(name), directory, str(directory), {}
        if is_hub_id(name):  # a snapshot's directory is named after its commit
            self._source, self._options = name.partition("@")[0], {"revision": directory.name}
            self.fingerprint = directory.name
        else:
            self.fingerprint = hash_files((path.name, path) for path in sorted(directory.iterdir()) if path.is_file())
        with self._use_transformers() as transformers:
            self.config = transformers.AutoConfig.from_pretrained(
                self._source, trust_remote_code=False, **self._options
            )
            (architecture,) = (self.config.architectures or ["model without a head"])[:1]
            # transformers would substitute a built-in class, which may compute different outputs.
            if hasattr(self.config, "auto_map") and not hasattr(transformers, architecture):
                raise self._make_error(_REMOTE_CODE_REASON)
        self.hub_task = next(task for task, suffix in _HEAD_SUFFIXES.items() if architecture.endswith(suffix))
        if self.hub_task == ENCODER:
            self.pooling = self._read_pooling_mode(architecture)
        else:
            self._read_labels()
        if self.config.is_encoder_decoder:
            raise self._make_error("it has both an encoder and a decoder")
        if getattr(self.config, "quantization_config", None):
            raise self._make_error("it is quantized, and loading it may download code")

    def _read_labels(self) -> None:
        self.labels = tuple(str(label) for _, label in sorted(self.config.id2label.items()))
        self.multi_label = self.config.problem_type == "multi_label_classification"
        if self.config.problem_type == "regression" or len(self.labels) < 2 - self.multi_label:
            raise self._make_error("it is a regression model")
        if any("entail" in label.lower() for label in self.labels):
            raise self._make_error("it classifies text pairs, and a student takes a single text")
        if len(set(self.labels)) < len(self.labels):
            raise self._make_error("id2label has duplicate labels")

    def _make_error(self, reason: str) -> RnnhubError:
        return RnnhubError(f"{self.name} cannot be a teacher: {reason}. {_SUPPORTED_TEACHERS}")

    @contextlib.contextmanager
    def _use_transformers(self) -> Iterator[ModuleType]:
        """Yield the transformers module with its logging suppressed, and convert any exception to a `RnnhubError`."""
        try:
            import transformers
        except ImportError:
            raise RnnhubError('This teacher needs transformers: pip install "rnnhub[distill]".') from None
        transformers_logging, verbosity = transformers.logging, transformers.logging.get_verbosity()
        had_progress_bars = transformers_logging.is_progress_bar_enabled()
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        try:
            yield transformers
        except RnnhubError:
            raise
        except Exception as error:  # the Hub, each file format and each architecture raise different types
            raise self._make_error(
                _REMOTE_CODE_REASON if "trust_remote_code" in str(error) else summarize_error(error)
            ) from None
        finally:
            transformers_logging.set_verbosity(verbosity)
            if had_progress_bars:
                transformers_logging.enable_progress_bar()

    def _find_file(self, name: str) -> Path | None:
        with self._use_transformers() as transformers, contextlib.suppress(OSError):
            return Path(transformers.utils.cached_file(self._source, name, **self._options))
        return None

    def _read_json(self, name: str) -> Any:
        path = self._find_file(name)
        with self._use_transformers():
            return json.loads(path.read_bytes()) if path else {}

    def _read_pooling_mode(self, architecture: str) -> str:
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in self._read_json("modules.json")}
        if "Pooling" not in modules:
            raise self._make_error(f"it is a {architecture}")
        if unsupported := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise self._make_error(f"it has a {min(unsupported)} module, and only Pooling and Normalize are supported")
        settings = self._read_json(f"{modules['Pooling']}/config.json")
        modes = settings.get("pooling_mode") or [key for key in settings if "_mode_" in key and settings[key]]
        for pooling, flag in _POOLING_FLAGS.items():
            if modes in (pooling, [flag]):
                return pooling
        raise self._make_error("its pooling mode is neither mean nor cls")

    @functools.cached_property
    def license(self) -> str:  # type: ignore[override]
        import huggingface_hub

        card = self._find_file("README.md")
        with self._use_transformers():
            value = ((card and huggingface_hub.metadata_load(card)) or {}).get("license") or "unknown"
            return ", ".join(value) if isinstance(value, list) else str(value)

    @functools.cached_property
    def network(self) -> "PreTrainedModel":
        options = {"trust_remote_code": False, "dtype": torch.float32, **_BUILT_IN_KERNELS, **self._options}
        with self._use_transformers() as transformers:
            model_class = getattr(transformers, f"AutoModel{_HEAD_SUFFIXES[self.hub_task]}")
            network, report = model_class.from_pretrained(self._source, output_loading_info=True, **options)
        if missing := [name for name in report["missing_keys"] if self.hub_task != ENCODER or "pooler" not in name]:
            raise self._make_error(f"its weights lack {min(missing)}, which would be randomly initialized")
        return network.eval()

    @functools.cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        with self._use_transformers() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False, **self._options
            )
        # Without a tokenizer's files, transformers creates one that has only special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise self._make_error("it has no tokenizer that returns character offsets")
        return tokenizer

    @functools.cached_property
    def max_length(self) -> int:
        encoder_config = self._read_json("sentence_bert_config.json") if self.hub_task == ENCODER else {}
        positions = getattr(self.config, "max_position_embeddings", None)
        limits = MAX_LENGTH, self.tokenizer.model_max_length, positions, encoder_config.get("max_seq_length")
        return min(limit for limit in limits if limit and limit > 0)

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters()) * 4

    def get_token_embeddings(self) -> tuple[Tokenizer, np.ndarray]:
        tokenizer = Tokenizer.from_pretrained_json(self.tokenizer.backend_tokenizer.to_str())
        table = self.network.get_input_embeddings().get_parameter("weight")[: tokenizer.size]
        return tokenizer, project_on_principal_components(table.numpy(force=True))

    def iter_outputs(self, texts: Sequence[str]) -> Iterator[tuple[int, ForwardOutput]]:
        """Split long texts into windows for a tagger, and truncate them otherwise, as transformers' pipelines do."""
        encoded = self._tokenize_texts(
            texts, return_offsets_mapping=True, return_overflowing_tokens=self.hub_task == TAGGER
        )
        text_indices = encoded.get("overflow_to_sample_mapping", range(len(texts)))
        windows, window_counts = dict[int, dict[int, ForwardOutput]](), np.bincount(text_indices)
        batches = self._forward_batches(encoded["input_ids"], MAX_BATCH_SIZE, MAX_BATCH_TOKENS, is_labeling=True)
        for rows, scores, states in batches:
            for row, row_scores, row_states in zip(rows, scores, states, strict=True):
                non_special = [
                    index for index, sequence in enumerate(encoded.sequence_ids(row)) if sequence is not None
                ]
                offsets = torch.tensor(encoded["offset_mapping"][row], dtype=torch.int32).reshape(-1, 2)[non_special]
                row_scores = row_scores[non_special] if self.hub_task == TAGGER else row_scores[None]
                text_windows = windows.setdefault(text_index := text_indices[row], {})
                text_windows[row] = ForwardOutput(offsets, row_scores, row_states[non_special])
                if len(text_windows) == window_counts[text_index]:
                    ordered_outputs = (output for _, output in sorted(windows.pop(text_index).items()))
                    yield text_index, ForwardOutput(*map(torch.cat, zip(*ordered_outputs, strict=True)))

    def predict_texts(self, texts: Sequence[str]) -> object:
        batches = self._forward_batches(
            self._tokenize_texts(texts)["input_ids"], BENCHMARK_BATCH_SIZE, BENCHMARK_BATCH_SIZE * MAX_LENGTH
        )
        return [scores.tolist() for _, scores, _ in batches]

    def _tokenize_texts(self, texts: Sequence[str], **options: bool) -> "BatchEncoding":
        return self.tokenizer(replace_surrogates(texts), truncation=True, max_length=self.max_length, **options)

    def _forward_batches(
        self, rows: list[list[int]], max_batch_size: int, max_tokens: int, is_labeling: bool = False
    ) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Yield the indices, scores and, if `is_labeling`, hidden states (batch, time, width) of length-sorted batches.

        Labeling uses the current GPU and bfloat16 if available. Benchmarks use float32 on the CPU, as for the student.
        """
        device = "cuda" if is_labeling and torch.cuda.is_available() else "cpu"
        bfloat16 = is_labeling and (
            torch.cuda.is_bf16_supported(False) if device == "cuda" else is_cpu_bfloat16_supported()
        )
        network, order = self.network.to(device), sorted(range(len(rows)), key=lambda row: len(rows[row]))
        pad_token_id = self.config.pad_token_id
        if pad_token_id is None or self.tokenizer.padding_side == "left":  # padding would hide the last token
            max_batch_size = 1
        bounds = compute_batch_bounds(np.sort([*map(len, rows)]), max_batch_size, max_tokens)
        for start, end in itertools.pairwise(bounds):
            ids, lengths = (tensor.to(device) for tensor in pad_sequences([rows[row] for row in order[start:end]]))
            mask = torch.arange(ids.shape[1], device=device) < lengths[:, None]
            ids = ids.where(mask, pad_token_id or 0)
            with (
                self._use_transformers(),
                torch.inference_mode(),
                torch.autocast(device, torch.bfloat16, enabled=bfloat16),
            ):
                result = network(ids, attention_mask=mask.long(), output_hidden_states=is_labeling)
            if self.hub_task == ENCODER:
                hidden_states = result.last_hidden_state.float()
                scores = F.normalize(
                    hidden_states[:, 0] if self.pooling == "cls" else (hidden_states * mask[..., None]).sum(1)
                )
            else:
                layers = result.hidden_states if is_labeling else [torch.empty(0)]
                hidden_states, scores = layers[round(HINT_DEPTH * (len(layers) - 1))], result.logits
            yield order[start:end], scores.float().cpu(), hidden_states.float().cpu()
