"""The autoencoding DataModule: texts, each of which is its own target."""

from collections.abc import Iterator

from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.loading.dataset import Example
from rnnhub.data.readers.text import TextRecord, read_texts
from rnnhub.data.split_source import SplitSource
from rnnhub.tasks.autoencoding.preprocessing import split_texts
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import PreprocessingContext
from rnnhub.training.preprocessing.splits import DataSettings


class AutoencodingDataSettings(DataSettings, TextSettings):
    pass


class AutoencodingDataModule(TaskDataModule):
    """A long text is split into several examples, as the pipeline splits it."""

    settings_class, target_column = AutoencodingDataSettings, "ids"
    config_fields = ("max_length", "lowercase")

    def read_records(self, source: SplitSource) -> Iterator[TextRecord]:
        return (record for record in read_texts(source, self.settings) if record.text.strip())

    def get_text(self, record: TextRecord) -> str:
        return record.text

    def get_sample(self, record: TextRecord) -> tuple[str, str]:
        return record.text, record.text

    def encode_records(self, records: list[TextRecord], context: PreprocessingContext) -> Iterator[Example]:
        config, texts = context.config, []
        all_pieces = split_texts(context.tokenizer, [record.text for record in records], config.max_length)
        for record, pieces in zip(records, all_pieces, strict=True):
            if len(pieces) > 1:
                message = (
                    f"texts have more than model.max_length={config.max_length} tokens, and are cut into several rows"
                )
                context.record_warning(message, record.location)
            texts += pieces
        for text, ids in zip(texts, context.tokenizer.encode_sentences(texts), strict=True):
            yield {"ids": ids, "reference": [*map(ord, text.lower() if config.lowercase else text)]}
