from torch import nn

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.models.configuration import EncoderOnlyConfig
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.pretrained import PreTrainedModel


class CountingModel(PreTrainedModel):
    task, hub_task, config_class = "counting", "other", EncoderOnlyConfig

    def __init__(self, config, tokenizer):
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size)
        self.head = nn.Linear(self.encoder.output_size, 1)

    def forward(self, ids, lengths):
        output, _ = self.encoder(ids, lengths)
        return (self.head(output)[..., 0] * make_token_mask(lengths, ids)).sum(1)
