from pydantic import Field

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.base.pipeline import Pipeline
from rnnhub.utils.settings import Settings


class CountingOptions(Settings):
    scale: int = Field(1, description="A factor for the count.")


class CountingPipeline(Pipeline[CountingOptions]):
    options_class = CountingOptions

    def predict(self, inputs, options):
        def predict_batch(texts):
            ids, lengths = pad_sequences(self.model.tokenizer.encode_batch(texts))
            return [{"count": options.scale * round(count)} for count in self.model(ids, lengths).tolist()]

        return self._map_inputs(predict_batch, inputs)

    def format_columns(self, result):
        return result
