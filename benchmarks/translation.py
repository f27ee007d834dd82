"""Beam search: rnnhub's pipeline against a straightforward batched PyTorch implementation of the same model.

Run from the repository's root: python -m benchmarks.translation
"""

import functools
import itertools
import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times, summarize_ratios
from rnnhub.tasks.translation.model import EXTRA_TOKENS, MAX_LENGTH_RATIO

CORPORA = {"translate-de-en": "multi30k", "translate-zh-en": "tatoeba"}
SENTENCE_COUNTS = {1: 16, 16: 64, 128: 256}  # by batch size


def apply_torch_linear(layer: nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


class TorchBeamSearch:
    """nn.LSTM, torch's attention and topk. The source's keys and values are made once, and copied for each beam."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.decoder, encoder = model, model.decoder, model.encoder.backbone
        self.decoder_rnns = [model.decoder.backbone.get_layer(i).to_torch() for i in range(model.config.decoder_layers)]
        self.encoder_rnns = []
        for layer in range(encoder.num_layers):
            rnn = nn.LSTM(encoder.get_weights(layer)[0].weight_ih.shape[1], encoder.hidden_size, 1, True, True, 0, True)
            rnn.load_state_dict({name: getattr(encoder, name.replace("l0", f"l{layer}")) for name in rnn.state_dict()})
            self.encoder_rnns.append(rnn.eval())

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.model.encoder.embedding.weight) * self.model.encoder.scale

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.model.config.attention_heads, -1)).transpose(1, 2)

    def encode(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        x = vectors = self.embed(ids)
        for rnn, norm in zip(self.encoder_rnns, self.model.encoder.backbone.norms, strict=True):
            packed, (last, _) = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            x = norm.norm(pad_packed_sequence(packed, batch_first=True)[0])
        states = self.model.memory[1](apply_torch_linear(self.model.memory[0], torch.cat([x, vectors], 2)))
        keys = [self.split_heads(apply_torch_linear(each.key, states)) for each in self.decoder.attentions]
        values = [self.split_heads(apply_torch_linear(each.value, states)) for each in self.decoder.attentions]
        return apply_torch_linear(self.model.bridge, torch.cat([*last], 1)).tanh(), keys, values

    def step(
        self, tokens: Tensor, states: list, summary: Tensor, keys: list, values: list, valid_mask: Tensor
    ) -> Tensor:
        decoder, x = self.decoder, self.embed(tokens[:, None])
        for layer, (rnn, attention) in enumerate(zip(self.decoder_rnns, decoder.attentions, strict=True)):
            norm = decoder.rnn_norms[layer]
            output, states[layer] = rnn(norm(x) if layer else x, states[layer])
            x = x + output if layer else norm(output) + summary[:, None]
            query = self.split_heads(apply_torch_linear(attention.query, decoder.attention_norms[layer](x)))
            context = F.scaled_dot_product_attention(query, keys[layer], values[layer], valid_mask)
            x = x + apply_torch_linear(attention.output, context.transpose(1, 2).flatten(2))
        norm, up_projection, _, down_projection = decoder.feedforward
        x = decoder.output_norm(
            x + apply_torch_linear(down_projection, apply_torch_linear(up_projection, norm(x)).relu())
        )
        return F.linear(x[:, 0], self.model.encoder.embedding.weight, self.model.bias).log_softmax(1)

    @torch.inference_mode()
    def __call__(self, texts: list[str], num_beams: int) -> list[str]:
        """Decode the whole batch until every sentence meets rnnhub's stopping criterion."""
        tokenizer, batch, width = self.model.tokenizer, len(texts), num_beams
        sources = [torch.tensor(ids) for ids in tokenizer.encode_sentences(texts)]
        ids, lengths = pad_sequence(sources, batch_first=True), torch.tensor([*map(len, sources)])
        repeat_for_beams = functools.partial(torch.repeat_interleave, repeats=width, dim=0)
        summary, keys, values = self.encode(ids, lengths)
        valid_mask = (torch.arange(ids.shape[1]) < lengths[:, None])[:, None, None]
        memory = (
            repeat_for_beams(summary),
            [*map(repeat_for_beams, keys)],
            [*map(repeat_for_beams, values)],
            repeat_for_beams(valid_mask),
        )
        states = [(memory[0][None], torch.zeros_like(memory[0][None])) for _ in self.decoder_rnns]
        history = torch.full((batch * width, 1), tokenizer.newline)
        scores = F.pad(torch.zeros(batch, 1), (0, width - 1), value=-math.inf)
        finished, done = [[] for _ in texts], [False] * batch
        for length in range(1, MAX_LENGTH_RATIO * ids.shape[1] + EXTRA_TOKENS):
            log_p = self.step(history[:, -1], states, *memory)
            log_p[:, tokenizer.unknown_id] = -math.inf
            totals, indices = (scores.view(-1, 1) + log_p).view(batch, -1).topk(2 * width)
            rows, tokens = indices // log_p.shape[1] + width * torch.arange(batch)[:, None], indices % log_p.shape[1]
            ends = tokens == tokenizer.newline
            for source, index in ends[:, :width].nonzero().tolist():
                if not done[source]:
                    hypotheses = totals[source, index].item() / length, history[rows[source, index], 1:].tolist()
                    finished[source] = sorted([*finished[source], hypotheses], reverse=True)[:width]
            scores, selected = totals.masked_fill(ends, -math.inf).topk(width)
            for source, best in enumerate(scores[:, 0].tolist()):
                done[source] |= len(finished[source]) == width and best / length <= finished[source][-1][0]
            if all(done):
                break
            rows = rows.gather(1, selected).flatten()
            history = torch.cat([history[rows], tokens.gather(1, selected).view(-1, 1)], 1)
            states = [(h[:, rows], c[:, rows]) for h, c in states]
        return [
            "".join(tokenizer.decode_pieces(hypotheses[0][1])).strip() if hypotheses else "" for hypotheses in finished
        ]


def load_source_sentences(name: str, model: nn.Module) -> list[str]:
    """Return the validation split's source sentences in a random order."""
    languages = model.config.model_dump(include={"source_language", "target_language"})
    texts = [
        pair.source for pair in rnnhub.TranslationDataModule(CORPORA[name], **languages).iter_records("validation")
    ]
    return [texts[index] for index in torch.randperm(len(texts))]


def main() -> None:
    torch.manual_seed(0)
    print(
        describe_machine(),
        "\n\n| model | batch | beams | plain, ms a sentence | rnnhub | ratio |\n" + "| --- " * 6 + "|",
    )
    ratios = []
    for name in sys.argv[1:] or CORPORA:
        pipeline = rnnhub.pipeline(name)
        plain, texts = TorchBeamSearch(pipeline.model), load_source_sentences(name.rpartition("/")[2], pipeline.model)
        for (size, count), beams in itertools.product(SENTENCE_COUNTS.items(), (1, 5, 10)):
            batches = [texts[start : start + size] for start in range(0, count, size)]

            def translate_batches(translate: object, batches: list = batches, beams: int = beams) -> list:
                return [result for batch in batches for result in translate(batch, num_beams=beams)]

            # The pipeline splits a text of several sentences, and the plain search does not.
            same = [
                result["translation_text"] == other
                for result, other in zip(translate_batches(pipeline), translate_batches(plain), strict=True)
            ]
            assert sum(same) >= 0.9 * count
            times = measure_min_times(
                {
                    "plain": functools.partial(translate_batches, plain),
                    "ours": functools.partial(translate_batches, pipeline),
                }
            )
            ratios.append(times["plain"] / times["ours"])
            row = " | ".join(f"{1e3 * each / count:.2f}" for each in times.values())
            print(f"| {name} | {size} | {beams} | {row} | {ratios[-1]:.1f} |", flush=True)
    print(f"\n{summarize_ratios(ratios)}")


if __name__ == "__main__":
    main()
