import numpy as np

from rnnhub.data.formats.tables import TextSettings
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.splits import DataSettings


class CountingDataSettings(DataSettings, TextSettings):
    pass


class CountingDataModule(TaskDataModule):
    settings_class = CountingDataSettings

    def read_records(self, source):
        return ((row.cells["text"], row.cells["count"]) for row in source.iter_rows(self.settings))

    def get_text(self, record):
        return record[0]

    def get_sample(self, record):
        return record

    def encode_records(self, records, context):
        for (_, count), ids in zip(records, context.tokenizer.encode_batch([text for text, _ in records]), strict=True):
            yield {"ids": ids, "targets": np.array([count], np.float32)}
