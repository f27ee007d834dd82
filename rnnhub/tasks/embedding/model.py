"""A recurrent sentence encoder."""

from typing import ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rnnhub.kernels.transfer import to_device
from rnnhub.models.backbone import HiddenStates, Size
from rnnhub.models.configuration import EncoderOnlyConfig
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.linear import Linear
from rnnhub.nn.pooling import Pooling, PoolingType
from rnnhub.nn.windows import encode_and_pool
from rnnhub.text.tokenizer import Tokenizer


class EmbeddingConfig(EncoderOnlyConfig):
    inferred_fields: ClassVar[set[str]] = {"vector_size"}
    vector_size: Size = Field(1, description="The size of the output vector, inferred from the data or the teacher.")
    pooling: PoolingType = Field("mean", description="The pooling over tokens: `last`, `max`, `mean` or `attention`.")


class EmbeddingModel(PreTrainedModel):
    task, hub_task, config_class = "embedding", "feature-extraction", EmbeddingConfig
    task_description = "text embeddings"

    def __init__(self, config: EmbeddingConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size)
        self.pooling = Pooling(config.pooling, self.encoder.output_size, config.bidirectional)
        self.head = Linear(self.encoder.output_size, config.vector_size)

    def forward(
        self, ids: Tensor, lengths: Tensor, *, output_hidden_states: bool = False
    ) -> Tensor | tuple[Tensor, HiddenStates]:
        """Embed each text.

        Args:
            ids: (batch, time)
            lengths: (batch,)
            output_hidden_states: also return the encoder's hidden states.

        Returns:
            Unit vectors (batch, vector_size), with zeros for an empty text, and, if requested, each encoder layer's
            output (batch, time, size).
        """
        if output_hidden_states:
            output, _, hidden_states = self.encoder(ids, lengths, output_hidden_states=True)
            return self._project(self.pooling(output, lengths), lengths), hidden_states
        return self._project(encode_and_pool(self.encoder, self.encoder.backbone, self.pooling, ids, lengths), lengths)

    def _project(self, pooled: Tensor, lengths: Tensor) -> Tensor:
        return F.normalize(self.head(pooled).float()) * (to_device(lengths, pooled.device) > 0)[:, None]

    def describe_outputs(self) -> str:
        return f"A text gives {self.config.vector_size} numbers. {super().describe_outputs()}"
