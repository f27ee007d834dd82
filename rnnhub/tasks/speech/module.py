"""The speech recognition LightningModule."""

from typing import Any, ClassVar

from torch import Tensor

from rnnhub.data.loading.dataset import Batch, decode_text_column
from rnnhub.nn.ctc_loss import compute_ctc_loss
from rnnhub.tasks.speech.chunking import (
    MAX_UNCHUNKED_FRAMES,
    SpeechDecodingConfig,
    build_decoder,
    encode_chunks,
    fits_single_pass,
)
from rnnhub.tasks.speech.data import SpeechDataModule
from rnnhub.tasks.speech.metrics import ErrorRates
from rnnhub.tasks.speech.model import SpeechModel
from rnnhub.tasks.speech.pipeline import SpeechPipeline
from rnnhub.text.transcripts import TranscriptTokenizer
from rnnhub.training.module import TaskModule
from rnnhub.training.preprocessing.tokenizers import get_cached_tokenizer
from rnnhub.utils.errors import RnnhubError


class SpeechModule(TaskModule):
    model_class, data_class, pipeline_class = SpeechModel, SpeechDataModule, SpeechPipeline
    fine_tuning_defaults: ClassVar = {"lr": 3e-4}  # the default rate would cause catastrophic forgetting
    fixed_settings = (
        *("lowercase", "punctuation", "mel_bins", "highest_hz", "stride", "channels"),
        *("cell", "hidden_size", "num_layers", "bidirectional", "readout_size", "conv_kernel_size", "ffn_size"),
    )
    _decoder: Any = None  # None is greedy decoding

    def create_model(self, config: Any, data: Any) -> SpeechModel:
        text_options = config.lowercase, config.punctuation
        tokenizer = get_cached_tokenizer(
            TranscriptTokenizer,
            data,
            text_options,
            lambda: TranscriptTokenizer.from_transcripts(data.iter_tokenizer_texts(), *text_options),
        )
        if not "".join(tokenizer.tokens[1:]).strip():
            raise RnnhubError(
                f"Every transcript of {data.get_split_name('train')} is empty. Is data.text_column right?"
            )
        return SpeechModel(config, tokenizer)

    def set_decoding_options(self, options: dict[str, Any]) -> None:
        self._decoder = build_decoder(self.model, SpeechDecodingConfig.parse(options, "decoding"))

    def get_primary_metrics(self) -> tuple[str, ...]:
        return "wer", "cer", "accuracy"

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        """Include the loss, which is the only sign of progress until the model emits characters."""
        return -scores["wer"] - scores["cer"] - 0.01 * scores["loss"]

    def compute_loss(self, batch: Batch) -> Tensor:
        if "usable" in batch:  # a user's DataLoader also yields the clips that a DataModule excludes from training
            is_usable = batch["usable"][:, 0].cpu().bool()
            batch = {
                key: batch[key][is_usable] for key in ("features", "features_lengths", "targets", "targets_lengths")
            }
        return self.model.compute_loss(
            batch["features"], batch["features_lengths"], batch["targets"], batch["targets_lengths"]
        )

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> ErrorRates:
        return ErrorRates(**options)

    def update_metric(self, metric: ErrorRates, batch: Batch) -> None:
        """Transcribe every clip as the pipeline would. The loss is in nats per character."""
        model, features, lengths = self.model, batch["features"], batch["features_lengths"]
        decoder = self._decoder or build_decoder(model, SpeechDecodingConfig())
        usable = batch["usable"][:, 0].cpu().bool()
        # A long recording is encoded in a single pass only if the loss needs it.
        single_pass_lengths = lengths.where(usable | (lengths <= MAX_UNCHUNKED_FRAMES), 0)
        log_probs, steps = model(features[:, : max([1, *single_pass_lengths.tolist()])], single_pass_lengths)
        transcripts = []
        for row, (frame_count, scores) in enumerate(zip(lengths.tolist(), log_probs.cpu(), strict=True)):
            recording, stream = features[row, :frame_count].float().cpu().numpy(), decoder.stream()
            is_single_pass = fits_single_pass(model, recording)
            for chunk in [scores[: steps[row]]] if is_single_pass else encode_chunks(model, [recording]):
                stream.feed(chunk)
            transcripts.append(stream.finish().text)
        target_lengths = batch["targets_lengths"][usable]
        loss = compute_ctc_loss(log_probs[usable], steps[usable], batch["targets"][usable], target_lengths)
        metric.update(transcripts, decode_text_column(batch, "reference"), loss.item(), int((target_lengths + 1).sum()))
